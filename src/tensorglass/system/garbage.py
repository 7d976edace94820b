"""Limits the work of Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Turn off the garbage collector's full (oldest-generation) collections for the length of the block.

    Each one walks every live object, so while a large graph grows they would take quadratic time.
    """
    young, middle, full = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if full != _NEVER:  # Otherwise another thread got here first, and will put it back.
            gc.set_threshold(young, middle, full)
