"""Turns an error into an HTTP status, and into the body that OpenAI's or the Open Inference Protocol's clients read."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from tensorglass import errors
from tensorglass.server.responses import json_response

logger = logging.getLogger("tensorglass.server")

# These come of what a request holds. Any other error is the server's.
_CLIENT_ERRORS = (
    errors.InputError,
    errors.OptionError,
    errors.UnknownKey,
    errors.IndexOutOfRange,
    errors.DivisionByZero,
)
# A message may quote the request, which may be megabytes long.
MAX_MESSAGE_LENGTH = 1000
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class HttpRefusal(Exception):
    """An answer other than 200. `param` names the field at fault, and `code` is for programs to test."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
        self.param = param
        self.code = code

    def openai_body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        """Make the response in the form of the protocol that `path` belongs to."""
        body = {"error": self.message} if path.startswith("/v2") else self.openai_body()
        return json_response(body, self.status, _HEADERS.get(self.status))


def over_limit(status: int, what: str, limit: str, value: int, param: str | None = None) -> HttpRefusal:
    """Make the refusal of a request that is past one of `ServerLimits`, whose name is its code."""
    return HttpRefusal(status, f"{what}, and the server's {limit} is {value:,}.", param=param, code=limit)


def as_refusal(error: Exception, request_id: str) -> HttpRefusal:
    """Choose the answer to an error. The details of the server's own go only to its log."""
    if isinstance(error, HttpRefusal):
        return error
    if isinstance(error, HTTPException):
        return HttpRefusal(error.status_code, error.detail)
    if isinstance(error, _CLIENT_ERRORS):
        return HttpRefusal(400, str(error))
    logger.error("%s failed", request_id, exc_info=error)
    if isinstance(error, MemoryError):
        return HttpRefusal(503, "The server has too little memory for this request.", code="out_of_memory")
    return HttpRefusal(500, f"The server failed with {type(error).__name__}. Its log has the rest, under {request_id}.")
