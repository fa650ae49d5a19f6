"""Turns errors into responses of OpenAI's shape."""

import traceback
from typing import Any

from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from specfast.errors import ConstraintError, PromptError, PromptTooLong, SettingError, SpecfastError
from specfast.utils.logging import log

FAILURE = "specfast.failure"  # Under this key, a request's scope has the reason of its failure, for the log.
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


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
        if isinstance(error, PromptError | SettingError):
            too_long = isinstance(error, PromptTooLong)
            return cls(400, str(error), code="context_length_exceeded" if too_long else None)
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

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self)[:1000].encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error if self.text is None else {**error, "text": self.text}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return _ErrorResponse(self.body(), self.status, headers)


class _ErrorResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        self._reason = content["error"]["message"]
        return super().render(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[FAILURE] = self._reason
        await super().__call__(scope, receive, send)
