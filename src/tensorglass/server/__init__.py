"""Serves models over HTTP. It knows tasks and engines only through their public interfaces."""

from typing import TYPE_CHECKING, Any

from tensorglass.server.limits import ServerLimits

if TYPE_CHECKING:
    from tensorglass.server.app import create_app

__all__ = ["ServerLimits", "create_app"]


def __getattr__(name: str) -> Any:
    """Import the application on first use, so that the command can list its flags without the extra `serve`."""
    if name != "create_app":
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from tensorglass.server.app import create_app

    return create_app
