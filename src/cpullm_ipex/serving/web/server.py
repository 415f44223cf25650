"""The server's lifecycle: listen, load the model, run a warm-up request, serve and shut down."""

import asyncio
import gc
import ipaddress
import logging
import ssl

from aiohttp import web

from ...options import ChatOptions, EngineOptions, HttpOptions, ServiceOptions
from ..service import start_service
from .app import Api

logger = logging.getLogger("cpullm_ipex")


def _build_ssl_context(options: HttpOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        if options.ssl_keyfile or options.ssl_ca_certs or options.ssl_cert_reqs:
            raise ValueError("the other --ssl flags need --ssl-certfile")
        return None
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=options.ssl_ca_certs)
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
    except OSError as error:
        raise OSError(f"cannot read the files that the --ssl flags name: {error}") from error
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    return context


def _filter_log_record(record: logging.LogRecord) -> bool:
    """Return False for aiohttp's protocol errors, which would quote the request in the log."""
    error = record.exc_info and record.exc_info[1]
    return not type(error).__module__.startswith("aiohttp")


async def serve(
    engine_options: EngineOptions,
    chat_options: ChatOptions,
    service_options: ServiceOptions,
    http_options: HttpOptions,
) -> None:
    """Serve until cancelled, then drain. Raise OSError or EngineError on a fatal error."""
    api, ssl_context = Api(http_options), _build_ssl_context(http_options)
    logging.getLogger("aiohttp.server").addFilter(_filter_log_record)
    runner = web.AppRunner(api.app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        # Bind before loading the model, so that a port conflict is reported immediately.
        await web.TCPSite(
            runner, http_options.host, http_options.port, ssl_context=ssl_context, backlog=1024
        ).start()
        addresses = [ipaddress.ip_address(address[0]) for address in runner.addresses]
        api.middleware.is_loopback_only = all(address.is_loopback for address in addresses)
        if not (http_options.api_keys or api.middleware.is_loopback_only):
            logger.warning(
                "No --api-key is set: anyone who can reach %s can use this server.",
                http_options.host,
            )
        async with start_service(engine_options, chat_options, service_options) as service:
            # Otherwise each full collection would stall streams to traverse the libraries' objects.
            gc.freeze()
            api.service = service
            host = f"[{http_options.host}]" if ":" in http_options.host else http_options.host
            scheme = "https" if ssl_context else "http"
            url = f"{scheme}://{host}:{runner.addresses[0][1]}/v1"
            logger.info("Ready: serving %s at %s", service.model_name, url)
            try:
                await service.supervisor.wait_until_failed()
            except asyncio.CancelledError:
                logger.info("Stopping")
                await api.drain(http_options.shutdown_timeout)
    finally:
        # Otherwise extension modules, such as triton's, report their objects as leaks.
        gc.unfreeze()
        api.service, api.unavailable_reason = None, "the server is stopping"
        await runner.cleanup()
