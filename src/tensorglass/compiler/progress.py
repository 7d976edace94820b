"""Tells whoever shows progress that a kernel has been generated."""

import contextlib
from collections.abc import Callable, Iterator

_listeners: list[Callable[[], None]] = []


@contextlib.contextmanager
def on_each_kernel(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` for each kernel that is generated, and not found in the cache, during a `with` block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def kernel_generated() -> None:
    for listener in list(_listeners):
        listener()
