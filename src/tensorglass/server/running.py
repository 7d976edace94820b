"""Runs an application on uvicorn, until a signal ends it."""

import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from tensorglass.errors import OptionError

# Longer than clients keep an idle connection, so that none sends a request just as the server closes it.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Take an address, so that one in use is found before any model is compiled. Nothing can connect to it yet."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise OptionError(f"Can't listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def make_server(app: ASGIApp, drain_seconds: int) -> uvicorn.Server:
    """Configure uvicorn. The gate writes the log of requests, with their ids."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def stop_on_sigterm(server: uvicorn.Server) -> None:
    """Have SIGTERM end `server.run` normally, once the requests in flight have finished.

    While it runs, uvicorn has its own handler. It then raises the signal again, which by default kills the process.
    """
    signal.signal(signal.SIGTERM, server.handle_exit)
