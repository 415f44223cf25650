"""Host, origin and API key checks, CORS headers, and conversion of errors to responses."""

import hashlib
import hmac
import ipaddress
import logging
import re
import socket
import traceback
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from ...options import HttpOptions
from ..api.routes import ENDPOINTS
from ..errors import ApiError

logger = logging.getLogger("cpullm_ipex")

PUBLIC_PATHS = ("/", "/health")
CLIENT_ID = web.RequestKey("client_id", int)  # the index of the request's API key


def to_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.text or error.reason)
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return ApiError(400, "the body is truncated or has an invalid encoding")
    stack_trace = "".join(
        traceback.format_tb(error.__traceback__)
    )  # its message may quote a prompt
    logger.error(
        "Unhandled exception in a request: %s\n%s", type(error).__name__, stack_trace.rstrip()
    )
    return ApiError(500, "internal server error; see the server log")


def _hash_key(key: str) -> bytes:
    """Hash `key` to a fixed length, so that a comparison does not leak the key's length."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _get_host_name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority).strip("[]").removesuffix(".").lower()


def _parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


class Middleware:
    def __init__(self, options: HttpOptions) -> None:
        self._key_digests = [_hash_key(key) for key in options.api_keys]
        self._allowed_origins = options.allowed_origins
        self._proxy_hosts = set(map(_get_host_name, options.allowed_hosts))
        self._known_hosts = {"localhost", options.host.lower(), socket.gethostname().lower()}
        self._known_hosts |= self._proxy_hosts
        self.is_loopback_only = True  # the server sets it from the addresses that it has bound

    def _is_origin_allowed(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (
            "*" in self._allowed_origins or origin in self._allowed_origins
        )

    def _check_host(self, request: web.Request) -> None:
        """Block DNS rebinding, by which a web page reaches a local server under its own name.

        A key prevents it too. On other addresses, where containers and clusters assign names that
        are unknown here, only requests from browsers are checked.
        """
        name = _get_host_name(request.headers.get("Host", "localhost"))
        is_known = name in self._known_hosts or name.endswith(".localhost") or _parse_address(name)
        if is_known or self._key_digests or "*" in self._proxy_hosts:
            return
        if self.is_loopback_only or "Origin" in request.headers:
            raise ApiError(403, f"the host name {name[:200]!r} is not in --allowed-hosts")

    def _check_origin(self, request: web.Request) -> None:
        """Reject cross-site requests, which cannot read the response but could load the engine."""
        site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
        if site in ("cross-site", "same-site"):
            is_cross_origin = request.method == "POST"
        else:
            authority = (origin or "").partition("://")[2]
            is_cross_origin = origin is not None and not (
                site == "same-origin"
                or authority.lower() == request.headers.get("Host", "").lower()
                or _get_host_name(authority) in self._proxy_hosts
            )
        if is_cross_origin and not self._is_origin_allowed(request):
            raise ApiError(403, "the request's origin is not in --allowed-origins")

    def _check_request(self, request: web.Request) -> None:
        self._check_host(request)
        if request.path in PUBLIC_PATHS:
            return
        self._check_origin(request)
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        request_keys = [
            bearer if scheme.lower() == "bearer" else "",
            request.headers.get("X-Api-Key", ""),
        ]
        matches = [
            index
            for candidate in map(_hash_key, request_keys)
            for index, key in enumerate(self._key_digests)
            if hmac.compare_digest(candidate, key)
        ]
        if self._key_digests and not matches:
            raise ApiError(401, "the API key is missing or invalid")
        request[CLIENT_ID] = matches[0] if matches else 0

    @web.middleware
    async def handle_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._is_origin_allowed(request):
            requested_headers = request.headers.get("Access-Control-Request-Headers", "")
            headers = {"Access-Control-Allow-Methods": "GET, POST"}
            headers["Access-Control-Allow-Headers"] = (
                requested_headers if requested_headers.isascii() else ""
            )
            return web.Response(status=204, headers=headers)
        try:
            self._check_request(request)
            return await handler(request)
        except Exception as cause:
            error, allow = to_api_error(cause), getattr(cause, "headers", {}).get("Allow")
        headers_by_status: dict[int, Any] = {
            401: {"WWW-Authenticate": "Bearer"},
            405: {"Allow": allow},
            429: {"Retry-After": "1"},
        }
        endpoint = ENDPOINTS.get(request.path)
        body = endpoint.format_error(error) if endpoint else error.to_openai_body()
        return web.json_response(
            body, status=error.status, headers=headers_by_status.get(error.status)
        )

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        if self._allowed_origins:
            response.headers["Vary"] = "Origin"
        if self._is_origin_allowed(request):
            origin = "*" if "*" in self._allowed_origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
