"""Limits the work of Python's cyclic garbage collector."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30
# New objects between two young collections: so many that most of a pass's are dead by their first collection.
# What survives two counts toward a full one, which would follow the block and take longer than a small compilation.
_YOUNG_OBJECTS = 50_000


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Turn off the garbage collector's full (oldest-generation) collections for the block, and make young ones rare.

    Each full one walks every live object, so while a large graph grows they would take quadratic time.
    """
    young, middle, full = gc.get_threshold()
    if full == _NEVER:  # An outer block or another thread got here first, and will put the thresholds back.
        yield
        return
    is_automatic = young > 0
    gc.set_threshold(max(young, _YOUNG_OBJECTS) if is_automatic else young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, full)


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Collect no garbage in the block, and if it imports modules, move all objects to the oldest generation.

    Modules are never garbage, but so many new objects would soon bring on a full collection, which takes several tenths
    of a second in a process that has loaded PyTorch.
    """
    modules = len(sys.modules)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if len(sys.modules) > modules and not gc.get_freeze_count():  # What the user has frozen stays so.
            gc.freeze()
            gc.unfreeze()
    finally:
        if was_enabled:
            gc.enable()
