"""Errors that reject or fail a request, and their HTTP bodies."""

from typing import Any

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(ValueError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def to_openai_body(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": error_type, "param": self.param, "code": None}
        }

    def to_anthropic_body(self) -> dict[str, Any]:
        default_type = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "type": _ANTHROPIC_ERROR_TYPES.get(self.status, default_type),
            "message": str(self),
        }
        return {"type": "error", "error": error}


class EngineError(RuntimeError):
    """The engine cannot be started."""
