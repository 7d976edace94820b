"""One HTTP request's id, its progress, and what must be undone when it ends."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Message, Send

from tensorglass.server.service import Service

T = TypeVar("T")
# The key under which a request's ASGI scope has its exchange.
SCOPE_KEY = "tensorglass.exchange"


class Exchange:
    """A request and its response.

    Attributes:
        id: Its name in logs, dumps and profiles. The server chooses it, since it decides whose rows a recording gets.
        model: The name of the model that it uses, once that is known to be served.
        status: The response's status, or 0 until that is sent.
        sending_since: When the send began that the client is holding up, if there is one.
    """

    def __init__(self, service: Service, send: Send) -> None:
        self.service = service
        self.id = f"req_{secrets.token_hex(12)}"
        self.start = time.monotonic()
        self.body = b""
        self.model = ""
        self.status = 0
        self.is_complete = False
        self.sending_since: float | None = None
        self._send = send
        self._undoings: list[Callable[[], object]] | None = []
        self._lock = threading.Lock()

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope[SCOPE_KEY]
        return exchange

    def use_model(self, name: str | None, cls: type[T]) -> T:
        """Look up the model that the request names, and count the request as that model's."""
        self.model = self.service.models.resolve(name, cls)
        model: T = self.service.models.by_name[self.model]
        return model

    async def run_blocking(self, work: Callable[[], T]) -> T:
        """Do `work` on one of the model's threads. If the request is cancelled before it starts, it never does."""
        return await asyncio.get_running_loop().run_in_executor(self.service.workers[self.model], work)

    async def send(self, message: Message) -> None:
        """Send an ASGI message. The first gets the request's id, and the last ends the exchange."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
        self.sending_since = time.monotonic()
        await self._send(message)
        self.sending_since = None
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.is_complete = True
            # The client's next request must find this one's place in the queue free.
            self.end()

    def on_end(self, undo: Callable[[], object]) -> None:
        """Have `undo` called when the exchange ends, in whatever way.

        A worker thread may get here after the client has left, and then `undo` is called at once.
        """
        with self._lock:
            if self._undoings is not None:
                self._undoings.append(undo)
                return
        undo()

    def enter(self, manager: AbstractContextManager[T]) -> T:
        """Enter a context that lasts until the exchange ends."""
        entered = manager.__enter__()
        self.on_end(lambda: manager.__exit__(None, None, None))
        return entered

    def end(self) -> None:
        """Undo all that was registered, the latest first. To do so twice changes nothing."""
        with self._lock:
            undoings = self._undoings or []
            self._undoings = None
        for undo in reversed(undoings):
            undo()
