"""The HTTP routes."""

import asyncio
import base64
import contextlib
import functools
import hashlib
import json
import re
from importlib import metadata, resources

import prometheus_client
import pydantic_core
from aiohttp import web

from ...options import HttpOptions
from ..api.common import EventStream
from ..api.routes import ENDPOINTS, Endpoint
from ..errors import ApiError
from ..processing.cancellation import run_in_thread
from ..processing.schema import Json
from ..protocol import ResetPrefixCache
from ..service import Service
from . import openapi
from .middleware import CLIENT_ID, Middleware, to_api_error

MAX_BODY_BYTES = 8 << 20
CLIENT_TIMEOUT = 30  # seconds for a client to send its body, or to read each stream write


class Api:
    """Responds with 503 until `service` is set, after a successful warm-up request."""

    def __init__(self, options: HttpOptions) -> None:
        self.service: Service | None = None
        self.unavailable_reason = "the model is loading"
        self._open_request_count = 0  # requests with a body, from arrival to response
        self.middleware = Middleware(options)
        self.app = web.Application(
            middlewares=[self.middleware.handle_request], client_max_size=MAX_BODY_BYTES
        )
        self.app.on_response_prepare.append(self.middleware.add_headers)
        self._utility_routes = [
            web.get("/", self.get_page),
            web.get("/health", self.check_health),
            web.get("/ping", self.check_health),
            web.post("/ping", self.check_health),
            web.get("/v1/models", self.list_models),
            web.get("/version", self.get_version),
            web.get("/describe", self.get_description),
            web.get("/load", self.get_load),
            web.get("/metrics", self.get_metrics),
            web.get("/openapi.json", self.get_openapi),
            web.post("/reset_prefix_cache", self.reset_prefix_cache),
        ]
        self.app.add_routes(
            [*self._utility_routes, web.get("/v1/models/{name:.+}", self.list_models)]
        )
        self.app.add_routes(web.post(path, self.handle_endpoint) for path in ENDPOINTS)

    def _get_service(self) -> Service:
        if self.service is None:
            raise ApiError(503, self.unavailable_reason)
        return self.service

    async def drain(self, timeout: float) -> None:
        """Reject new requests, and wait up to `timeout` seconds for the open ones to finish."""
        self.service, self.unavailable_reason = None, "the server is stopping"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._open_request_count:
                    await asyncio.sleep(0.05)

    async def get_page(self, request: web.Request) -> web.Response:
        """A chat page for the browser"""
        html, policy = _load_page()
        headers = {"Content-Security-Policy": policy}
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def check_health(self, request: web.Request) -> web.Response:
        """200 while the engine is healthy"""
        if reason := self._get_service().supervisor.unhealthy_reason:
            raise ApiError(503, reason)
        return web.json_response({"status": "ready"})

    async def list_models(self, request: web.Request) -> web.Response:
        """List the model's names and its adapters"""
        service = self._get_service()
        common_fields = {"object": "model", "created": service.created, "owned_by": "cpullm_ipex"}
        common_fields["max_model_len"] = service.engine_info.max_model_len
        models = {
            name: common_fields
            | {"id": name, "parent": service.model_name if name in service.adapters else None}
            for name in (*service.options.served_model_names, *service.adapters)
        }
        if name := request.match_info.get("name"):
            service.resolve_adapter(name)
            return web.json_response(models[name])
        return web.json_response({"object": "list", "data": list(models.values())})

    async def get_version(self, request: web.Request) -> web.Response:
        """This server's version"""
        return web.json_response({"version": metadata.version("cpullm-ipex")})

    async def get_description(self, request: web.Request) -> web.Response:
        """The kernel that each operation uses"""
        return web.json_response({"description": self._get_service().supervisor.description})

    async def get_load(self, request: web.Request) -> web.Response:
        """The number of open requests"""
        return web.json_response({"server_load": self._open_request_count})

    async def get_metrics(self, request: web.Request) -> web.Response:
        """Metrics for Prometheus"""
        text = prometheus_client.generate_latest(self._get_service().metrics.registry)
        return web.Response(
            body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def get_openapi(self, request: web.Request) -> web.Response:
        """This document"""
        return web.json_response(
            await asyncio.to_thread(openapi.build_document, self._utility_routes)
        )

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        """Clear the prefix cache"""
        self._get_service().supervisor.send_command(ResetPrefixCache())
        return web.json_response({})

    async def handle_endpoint(self, request: web.Request) -> web.StreamResponse:
        service, endpoint = self._get_service(), ENDPOINTS[request.path]
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body size exceeds the limit of {MAX_BODY_BYTES} bytes")
        if self._open_request_count >= service.options.max_queued:
            raise ApiError(
                429,
                f"too many concurrent requests: {self._open_request_count} are open "
                f"and the limit is {service.options.max_queued}; retry later",
            )
        self._open_request_count += 1
        try:
            try:
                text = await asyncio.wait_for(request.read(), CLIENT_TIMEOUT)
            except TimeoutError:
                raise ApiError(
                    408, f"reading the body timed out after {CLIENT_TIMEOUT} s"
                ) from None
            body = await run_in_thread(endpoint.body_type.parse, text)
            result = await endpoint.handler(service.bind_client(request[CLIENT_ID]), body)
            if isinstance(result, dict):  # `json.dumps` would block for seconds on a large one
                encoded = pydantic_core.to_json(result)
                return web.Response(body=encoded, content_type="application/json", charset="utf-8")
            return await _send_event_stream(request, endpoint, result)
        finally:
            self._open_request_count -= 1


async def _send_event_stream(
    request: web.Request, endpoint: Endpoint, events: EventStream
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    response.content_type = "text/event-stream"
    has_typed_events = False  # such a stream ends with a typed event instead of [DONE]

    async def write_text(text: str) -> None:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            await response.write(text.encode())

    try:
        await response.prepare(request)
        try:
            async with contextlib.aclosing(events):
                async for event_batch in events:
                    has_typed_events |= any("type" in event for event in event_batch)
                    if event_batch:
                        await write_text("".join(map(_format_event, event_batch)))
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:  # the HTTP status has already been sent
            format_error = endpoint.format_stream_error or endpoint.format_error
            await write_text(_format_event(format_error(to_api_error(error))))
        if not has_typed_events:
            await write_text("data: [DONE]\n\n")
    except (ConnectionError, TimeoutError):  # the client disconnected or stopped reading
        if request.transport:
            request.transport.abort()
    return response


def _format_event(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


@functools.cache
def _load_page() -> tuple[str, str]:
    """Return the HTML, and a Content-Security-Policy that allows only its own script and style."""
    html = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    directives = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "frame-ancestors 'none'",
    ]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        directives.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join(directives)
