"""Keeps packed weights in step with a live module's, for `torch.compile`."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorglass.system.locks import Lock
from tensorglass.system.pages import Pages
from tensorglass.weights import refresh

# A write through `.data` moves no version counter, so this many words of each weight are compared on each call.
SAMPLES = 8

_version = operator.attrgetter("_version")


class _Snapshot:
    """A prepared `block`, with what shows whether the tensors that it was made from have changed.

    That is their addresses, their version counters and a digest of a few of their words. `forget` is called when one
    of them is freed.
    """

    def __init__(
        self, tensors: Sequence[Tensor], fingerprint: Callable[[int, int], int], forget: Callable[[Any], Any]
    ) -> None:
        # The storages too, since a new one may get the address of one that was just freed.
        self.watches = [weakref.ref(owner, forget) for x in tensors for owner in (x, x.untyped_storage())]
        self.versioned = [not x.is_inference() for x in tensors]
        self.marks = self._marks(tensors)
        self.samples = np.array([address for x in tensors for address in _sample_addresses(x)], np.int64)
        self._fingerprint = fingerprint
        self._list = (self.samples.ctypes.data, len(self.samples))
        self.digest = fingerprint(*self._list)
        self.block = Pages(0)

    def _marks(self, tensors: Sequence[Tensor]) -> list[int]:
        """List each tensor's address, and the version of those that have one."""
        return [*map(Tensor.data_ptr, tensors), *map(_version, itertools.compress(tensors, self.versioned))]

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        # The addresses are compared first: only if they hold is it safe to read the samples.
        return self._marks(tensors) == self.marks and self._fingerprint(*self._list) == self.digest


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


class LiveWeights:
    """A cache with a prepared block for each set of weights, since all modules of a class share Dynamo's graph."""

    def __init__(self, prepare: Callable[[Sequence[Tensor]], Pages], fingerprint: Callable[[int, int], int]) -> None:
        self._prepare = prepare
        self._fingerprint = fingerprint
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}
        self._preparing = Lock()
        refresh.caches.add(self)

    def forget(self) -> None:
        with self._preparing.held:
            self._snapshots.clear()

    def block_for(self, tensors: Sequence[Tensor]) -> Pages:
        """Give the block for these tensors, prepared again if they have changed."""
        key = tuple(map(id, tensors))
        snapshots = self._snapshots
        snapshot = snapshots.get(key)
        if snapshot is None or not snapshot.is_current(tensors):
            with self._preparing.held:
                snapshot = snapshots.get(key)
                if snapshot is None or not snapshot.is_current(tensors):
                    snapshots.pop(key, None)
                    snapshot = _Snapshot(tensors, self._fingerprint, lambda _: snapshots.pop(key, None))
                    snapshot.block = self._prepare(tensors)
                    snapshots[key] = snapshot
        return snapshot.block


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Raise the version counters of a fused optimizer's parameters, which it alone leaves as they were."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([x for x in group["params"] if x.grad is not None])


register_optimizer_step_post_hook(_after_optimizer_step)
