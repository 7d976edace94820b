"""`tg.refresh_weights`. It is apart from `live.py` so that calling it never loads PyTorch."""

import weakref
from typing import Protocol


class WeightCache(Protocol):
    """Something that holds weights prepared from a live module."""

    def forget(self) -> None:
        """Drop the prepared weights, so that the next call prepares them again."""


caches: weakref.WeakSet[WeightCache] = weakref.WeakSet()


def refresh_weights() -> None:
    """Make every `torch.compile`d model read its weights again on its next call.

    Only a write that moves no version counter and changes a small part of a weight needs this.
    """
    for cache in list(caches):
        cache.forget()
