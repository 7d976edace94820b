"""The middleware that every request passes: its key, its place in the queue, its body, its end and its log line."""

import asyncio
import hmac
import logging
import time
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorglass.server.exchange import SCOPE_KEY, Exchange
from tensorglass.server.refusals import HttpRefusal, as_refusal, over_limit
from tensorglass.server.responses import event
from tensorglass.server.service import Service
from tensorglass.server.uploads import receive_body

logger = logging.getLogger("tensorglass.server")

# What the log and the metrics show for a client that left, as nginx does.
CLIENT_LEFT = 499
# Monitors ask for these every few seconds, which would drown the log.
_QUIET_PATHS = ("/health", "/metrics", "/v2/health/live", "/v2/health/ready")
# A profile is wanted most when the queue is full, and only one runs at a time.
_UNQUEUED_PATHS = ("/glass-box/profile",)


class Gate:
    """Admits or refuses each request, and cancels it if its client leaves."""

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app = app
        self._service = service
        self._api_key = api_key
        self._queue_length = 0
        service.metrics.queue_length.set_function(lambda: self._queue_length)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = scope[SCOPE_KEY] = Exchange(self._service, send)
        request = Request(scope, receive)
        # Under a prefix, as behind Ray Serve's, routes go by the rest of the path.
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        status = CLIENT_LEFT
        try:
            await self._admit(exchange, request, path)
            await self._serve(exchange, scope, receive)
            status = exchange.status
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_refusal(error, exchange.id)
            status = refusal.status
            if not exchange.status:
                await refusal.response(path)(scope, receive, exchange.send)
            elif not exchange.is_complete:  # Only a stream fails after its status has gone out.
                await exchange.send({"type": "http.response.body", "body": event(refusal.openai_body())})
        finally:
            exchange.end()
            self._account(exchange, request, path, status)

    async def _admit(self, exchange: Exchange, request: Request, path: str) -> None:
        """Check the key. Then give a request that asks for work a place in the queue, and only then take its body."""
        if path != "/health":
            self._check_key(request)
        if request.method != "POST":
            return
        limits = self._service.limits
        if path not in _UNQUEUED_PATHS:
            if self._queue_length >= limits.max_queue:
                raise over_limit(429, "The queue is full", "max_queue", limits.max_queue)
            self._queue_length += 1
            exchange.on_end(self._leave_queue)
        exchange.body = await receive_body(request, path, limits)

    def _leave_queue(self) -> None:
        self._queue_length -= 1

    def _check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so this gives the bytes that were sent.
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise HttpRefusal(401, message, code="invalid_api_key")

    async def _serve(self, exchange: Exchange, scope: Scope, receive: Receive) -> None:
        """Run the route. Raises `ClientDisconnect` if the client leaves first, or stops taking the answer."""

        async def received_body() -> Message:
            return {"type": "http.request", "body": exchange.body}

        patience = self._service.limits.client_timeout
        route = asyncio.ensure_future(self._app(scope, received_body, exchange.send))
        departure = asyncio.ensure_future(_departure(receive))
        try:
            while not route.done() and not exchange.is_complete:
                is_stalled = exchange.sending_since and time.monotonic() - exchange.sending_since >= patience
                if departure.done() or is_stalled:
                    raise ClientDisconnect
                await asyncio.wait((route, departure), timeout=patience / 4, return_when=asyncio.FIRST_COMPLETED)
            await route
        finally:
            departure.cancel()
            if route.cancel():
                await asyncio.gather(route, return_exceptions=True)

    def _account(self, exchange: Exchange, request: Request, path: str, status: int) -> None:
        """Count a request that has ended, and log it. Its text is never logged."""
        seconds = time.monotonic() - exchange.start
        route = getattr(request.scope.get("route"), "name", "")
        metrics = self._service.metrics
        metrics.requests.labels(route, exchange.model, status).inc()
        if status == 200:
            metrics.latency.labels(route, exchange.model).observe(seconds)
        line = f"{exchange.id} {request.method} {quote(path[:200])} {status} {1e3 * seconds:.1f} ms"
        if exchange.model:
            line += f" model={exchange.model}"
        if clients_id := request.headers.get("x-client-request-id") or request.headers.get("x-request-id"):
            line += f" client_id={quote(clients_id[:100])}"
        logger.log(logging.DEBUG if status == 200 and path in _QUIET_PATHS else logging.INFO, "%s", line)


async def _departure(receive: Receive) -> None:
    """Wait until the client has disconnected. A server also says so once the response is complete."""
    while (await receive())["type"] != "http.disconnect":
        pass
