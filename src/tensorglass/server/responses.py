"""Writes JSON responses and streams of server-sent events."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

# Sends one or more whole events.
Emit = Callable[[bytes], Awaitable[None]]


def to_json(value: Any) -> bytes:
    """Encode a value as compact JSON, in which NaN and infinity are null."""
    return pydantic_core.to_json(value, inf_nan_mode="null")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, media_type="application/json")


def event(value: Any) -> bytes:
    """Encode a value as one server-sent event."""
    return b"data: %b\n\n" % to_json(value)


class EventStream(Response):
    """A response whose events `produce` emits.

    Unlike Starlette's `StreamingResponse` it takes no iterator, so each of several choices can emit its own.
    The gate watches for a disconnect, and reports an error as a last event.
    """

    def __init__(self, produce: Callable[[Emit], Awaitable[None]]) -> None:
        self._produce = produce
        self.status_code = 200
        self.background = None
        self.raw_headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._produce(lambda events: send({"type": "http.response.body", "body": events, "more_body": True}))
        await send({"type": "http.response.body", "body": b""})
