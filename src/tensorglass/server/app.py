"""Builds the ASGI application that serves some models."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from tensorglass.errors import OptionError
from tensorglass.server import chat, completions, embeddings, glass_box, inference, status, transcriptions
from tensorglass.server.gate import Gate
from tensorglass.server.limits import ServerLimits
from tensorglass.server.refusals import HttpRefusal
from tensorglass.server.service import Service

_ROUTERS = [x.router for x in (chat, completions, embeddings, transcriptions, inference, status, glass_box)]


def create_app(
    models: Mapping[str, Any],
    *,
    api_key: str | None = None,
    glass_box: bool = False,
    limits: ServerLimits | None = None,
) -> FastAPI:
    """Make the application that `tensorglass serve` runs, for any ASGI server.

    Args:
        models: Tasks and engines, by the names that clients will use.
        api_key: If given, every route but `/health` needs it as a bearer token.
        glass_box: Whether a request may ask for its own tensors, or for a profile of the server.
    """
    check_api_key(api_key)
    service = Service(models, limits or ServerLimits(), glass_box)
    app = FastAPI(
        routes=[route for router in _ROUTERS for route in router.routes],
        openapi_url=None,  # This also leaves out the docs pages, which load their scripts from other sites.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        exception_handlers={HTTPException: _leave_to_gate},
    )
    app.add_middleware(Gate, service, api_key)
    return app


def check_api_key(key: str | None) -> None:
    """Refuse a key that no client could send. An empty one is most likely a variable that was never set."""
    if key is not None and not (
        isinstance(key, str) and key and key.isascii() and key.isprintable() and " " not in key
    ):
        raise OptionError("The API key should be one or more ASCII characters, with no spaces.")


async def _leave_to_gate(request: Request, error: Exception) -> Response:
    """Pass on Starlette's own refusals, such as of an unknown path, so that they get the protocol's form."""
    if isinstance(error, HTTPException) and error.status_code == 404:
        # The usual causes are a base URL without /v1, and one of OpenAI's routes that this server lacks.
        paths = ", ".join(route.path_format for route in request.app.routes if route.path.startswith("/v1/"))
        raise HttpRefusal(404, f"There is no such route. Those for OpenAI's clients are {paths}.")
    raise error
