"""Only a missing connection may turn a failed download into a skip."""

import socket

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from support.hub import skip_if_hub_is_unreachable


def caused_by(cause):
    """Wrap an error as the hub's client and then Transformers do."""
    inner = LocalEntryNotFoundError("not in the cache")
    inner.__cause__ = cause
    outer = OSError("We couldn't connect")
    outer.__cause__ = inner
    return outer


@pytest.mark.parametrize("cause", [socket.gaierror(), ConnectionRefusedError(), OfflineModeIsEnabled(), None], ids=repr)
def test_a_missing_connection_is_a_skip(cause):
    with pytest.raises(pytest.skip.Exception), skip_if_hub_is_unreachable():
        raise caused_by(cause)


@pytest.mark.parametrize("error", [OSError("disk full"), ValueError("bad config"), caused_by(OSError("403"))], ids=repr)
def test_any_other_error_is_a_failure(error):
    # A skip that got past `raises` would only skip this test.
    with pytest.raises((type(error), pytest.skip.Exception)) as caught, skip_if_hub_is_unreachable():
        raise error
    assert caught.value is error
