"""Skips a test when the Hugging Face hub can't be reached, and for no other failure."""

import contextlib
import socket

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

# By name, since the hub's releases use different HTTP clients. These are the errors of httpx, its fork and requests.
CLIENT_CONNECTION_ERRORS = ("ConnectError", "ConnectTimeout", "ProxyError")


def _chain(error):
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_connection_error(error):
    if isinstance(error, LocalEntryNotFoundError):
        # With no cause, it means that offline mode allowed no request. Otherwise the cause decides.
        return error.__cause__ is None
    if isinstance(error, OfflineModeIsEnabled | ConnectionRefusedError | socket.gaierror):
        return True
    return type(error).__name__ in CLIENT_CONNECTION_ERRORS


@contextlib.contextmanager
def skip_if_hub_is_unreachable():
    """Skip if the block fails for want of a connection. An answer from the hub, even a 403 or a 404, is a failure."""
    try:
        yield
    except Exception as error:
        if any(_is_connection_error(link) for link in _chain(error)):
            pytest.skip(f"the hub can't be reached: {error}")
        raise
