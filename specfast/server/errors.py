"""Turns errors into responses of the shape that the route's protocol has."""

import traceback
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from specfast.errors import ConstraintError, PromptError, PromptTooLong, SettingError, SpecfastError
from specfast.utils.logging import log

FAILURE = "specfast.failure"  # Under this key, a request's scope has the reason of its failure, for the log.
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_ROUTES = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.text: str | None = None  # An answer that has failed its schema.

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLong):
            return _Overflow(error)
        if isinstance(error, PromptError | SettingError):
            return cls(400, str(error))
        if isinstance(error, ConstraintError):
            invalid = cls(422, str(error), code="invalid_answer")
            invalid.text = error.text
            return invalid
        # The log leaves the message out, because it could quote a prompt.
        log.error(
            "a request failed: %s\n%s",
            type(error).__name__,
            "".join(traceback.format_tb(error.__traceback__)),
        )
        return cls(500, str(error) if isinstance(error, SpecfastError) else "the server failed; see its log")

    @property
    def message(self) -> str:
        return str(self)[:1000].encode(errors="replace").decode()

    @property
    def _anthropic_message(self) -> str:
        return self.message

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": self._with_text(error)}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": self._with_text({"type": kind, "message": self._anthropic_message})}

    def _with_text(self, error: dict[str, Any]) -> dict[str, Any]:
        return error if self.text is None else {**error, "text": self.text}

    def response(self) -> Response:
        return _ErrorResponse(self)


class _Overflow(ApiError):
    """Has each protocol's own wording, since clients tell by it that they have to shorten a chat."""

    def __init__(self, error: PromptTooLong) -> None:
        message = (
            f"This model's maximum context length is {error.context} tokens. However, your messages resulted"
            f" in {error.tokens} tokens. Please reduce the length of the messages."
        )
        super().__init__(400, message, code="context_length_exceeded")
        self._error = error

    @property
    def _anthropic_message(self) -> str:
        return f"prompt is too long: {self._error.tokens} tokens > {self._error.context - 1} maximum"


class _ErrorResponse(Response):
    def __init__(self, error: ApiError) -> None:
        super().__init__()
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._error
        scope[FAILURE] = error.message
        body = error.anthropic_body() if scope["path"].startswith(_ANTHROPIC_ROUTES) else error.body()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
        await JSONResponse(body, error.status, headers)(scope, receive, send)
