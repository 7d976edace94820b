"""Keeps packed weights in step with a live module's, for `torch.compile`."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorglass.system.locks import Lock
from tensorglass.system.watched_words import WatchedWords, WordList, WordsMatch
from tensorglass.weights import refresh
from tensorglass.weights.tensor_words import tensor_words

# A write through `.data` moves no version counter, so this many words of each weight are compared on each call.
SAMPLES = 8

Prepared = TypeVar("Prepared")

_version = operator.attrgetter("_version")
# One for all caches, since each looks into the others while it prepares.
_preparing = Lock()


class Readers(NamedTuple):
    """The launcher's functions that hash and compare words of memory."""

    fingerprint: Callable[[int, int], int]
    words_match: WordsMatch


class _Snapshot(Generic[Prepared]):
    """What was `prepared` from some tensors, with what shows whether they have changed since.

    That is their addresses, layouts and version counters, and a digest of a few of their words. `forget` is called
    when one of them is freed.
    """

    prepared: Prepared

    def __init__(self, tensors: Sequence[Tensor], readers: Readers, forget: Callable[[Any], Any]) -> None:
        self.tensors = [weakref.ref(x, forget) for x in tensors]
        # The storages too, since a new one may get the address of one that was just freed.
        self.storages = [weakref.ref(x.untyped_storage(), forget) for x in tensors]
        self.versioned = [not x.is_inference() for x in tensors]
        self.words = _watched_words(tensors, readers.words_match)
        self.marks = self._marks(tensors)
        self.samples = np.array([address for x in tensors for address in _sample_addresses(x)], np.int64)
        self._readers = readers
        self._list = (self.samples.ctypes.data, len(self.samples))
        self.digest = readers.fingerprint(*self._list)

    def _marks(self, tensors: Sequence[Tensor]) -> list[Any]:
        """List each tensor's address, shape and strides, and the version of those that have one."""
        versions = map(_version, itertools.compress(tensors, self.versioned))
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.size, tensors), *map(Tensor.stride, tensors), *versions]

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        # The addresses are compared first: only if they hold is it safe to read the samples.
        return self._has_same_marks(tensors) and self._readers.fingerprint(*self._list) == self.digest

    def _has_same_marks(self, tensors: Sequence[Tensor]) -> bool:
        if self.words is not None and self.words.are_unchanged():
            return True
        # A word may have changed that is no mark, such as `requires_grad`.
        words = self.words and _watched_words(tensors, self._readers.words_match)
        if self._marks(tensors) != self.marks:
            return False
        self.words = words
        return True

    def is_stale(self) -> bool:
        """Whether any of the tensors that this was made from has changed or gone."""
        tensors = [x for reference in self.tensors if (x := reference()) is not None]
        return len(tensors) < len(self.tensors) or not self.is_current(tensors)


def _watched_words(tensors: Sequence[Tensor], words_match: WordsMatch) -> WatchedWords | None:
    """Find the words that hold the tensors' addresses, layouts and versions, which are quick to compare."""
    if (layout := tensor_words()) is None:
        return None
    words = WordList()
    for x in tensors:
        if not layout.watch_metadata(x, words):
            return None
        layout.watch_elements(x, words)
    return WatchedWords(words, words_match)


def _sample_addresses(x: Tensor) -> list[int]:
    """Choose the words of a tensor that are compared on each call."""
    addresses = []
    for n in range(min(SAMPLES, x.numel())):
        # Multiples of the golden ratio spread evenly, and don't fall into step with a row's length.
        rest = n if x.numel() <= SAMPLES else int(n * 0.6180339887 % 1 * x.numel())
        offset = 0
        for extent, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
            rest, position = divmod(rest, extent)
            offset += position * stride
        addresses.append((x.data_ptr() + (offset + 1) * x.itemsize - 1) & ~3)  # The word with the sign and exponent.
    return addresses


class LiveWeights(Generic[Prepared]):
    """A cache of what one graph has prepared from each set of weights, since all modules of a class share the graph.

    `prepare` takes the tensors, and what any graph has prepared from some of the same tensors, to share memory with.
    """

    def __init__(self, prepare: Callable[[Sequence[Tensor], Sequence[Prepared]], Prepared], readers: Readers) -> None:
        self._prepare = prepare
        self._readers = readers
        self._snapshots: dict[tuple[int, ...], _Snapshot[Prepared]] = {}
        with _preparing.held:
            refresh.caches.add(self)

    def forget(self) -> None:
        with _preparing.held:
            self._snapshots.clear()

    def prepared_from(self, tensors: Sequence[Tensor]) -> Prepared:
        """Give what was prepared from these tensors, and prepare it again if they have changed."""
        key = tuple(map(id, tensors))
        snapshots = self._snapshots
        snapshot = snapshots.get(key)
        if snapshot is None or not snapshot.is_current(tensors):
            with _preparing.held:
                snapshot = snapshots.get(key)
                if snapshot is None or not snapshot.is_current(tensors):
                    snapshots.pop(key, None)
                    snapshot = _Snapshot(tensors, self._readers, lambda _: snapshots.pop(key, None))
                    snapshot.prepared = self._prepare(tensors, self._relatives(set(key)))
                    snapshots[key] = snapshot
        return snapshot.prepared

    def _relatives(self, tensor_ids: set[int]) -> list[Prepared]:
        """List what every graph has prepared from any of these tensors, and drop what is stale among that.

        Otherwise a graph that is no longer called would keep a copy of the old weights.
        """
        caches = [cache._snapshots for cache in list(refresh.caches) if isinstance(cache, LiveWeights)]
        relatives = []
        for snapshots in caches:
            for key, snapshot in snapshots.copy().items():
                if tensor_ids.isdisjoint(key):
                    continue
                if snapshot.is_stale():
                    snapshots.pop(key, None)
                else:
                    relatives.append(snapshot.prepared)
        return relatives


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Raise the version counters of a fused optimizer's parameters, which it alone leaves as they were."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([x for x in group["params"] if x.grad is not None])


register_optimizer_step_post_hook(_after_optimizer_step)
