"""One store of packed weights for several programs, such as a model's specializations or an encoder and a decoder.

Each program packs its weights as its own kernels want them. The store then keeps one copy of each distinct buffer. It
goes by contents, so the programs need not agree on names, and two that pack a weight differently each keep their own.
"""

import weakref
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from tensorglass.memory.planner import aligned
from tensorglass.system.pages import Pages
from tensorglass.weights.store import Block

# A buffer is looked up by this much of its middle, where no padding lies, so that adding a mapped file reads little.
FINGERPRINT_BYTES = 1024
# Buffers are compared in pieces of this size, which bounds NumPy's temporary and ends a mismatch early.
COMPARED_BYTES = 1 << 20

# The size of each buffer of a block, by its offset.
Spans = Mapping[int, int]
# The memory of each buffer of a program, by the offset that the program gives it.
Buffers = dict[int, Block]


class WeightStore:
    """The distinct packed buffers of several programs. It holds them weakly, so each goes with its last program."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], list[weakref.ref[Block]]] = {}

    def add(self, block: Block, spans: Spans, known: Buffers | None = None) -> Buffers:
        """Give the store's copy of each of a block's buffers. The caller keeps these, and lets go of the block.

        If the store has none of them yet, they stay where they are. Otherwise the new ones move to a smaller block.
        `known` has the copies that the caller has already found, and those parts of the block are not read.
        """
        self._forget_freed()
        known = dict(known or {})
        own = {offset: block[offset : offset + size] for offset, size in spans.items() if offset not in known}
        known |= {offset: found for offset, buffer in own.items() if (found := self.find(buffer)) is not None}
        new = {offset: buffer for offset, buffer in own.items() if offset not in known}
        if known:
            new = _compacted(new)
        self.include(new.values())
        return known | new

    def include(self, buffers: Iterable[Block]) -> None:
        """Take buffers into the store where they lie."""
        for buffer in buffers:
            self._buffers.setdefault(_fingerprint(buffer), []).append(weakref.ref(buffer))

    def find(self, buffer: Block) -> Block | None:
        """Give the store's buffer with the same bytes, if it has one."""
        candidates = (reference() for reference in self._buffers.get(_fingerprint(buffer), ()))
        return next((other for other in candidates if other is not None and _are_equal(buffer, other)), None)

    def _forget_freed(self) -> None:
        alive = {key: [x for x in references if x() is not None] for key, references in self._buffers.items()}
        self._buffers = {key: references for key, references in alive.items() if references}


def gathered(buffers: Buffers, size: int) -> Block:
    """Copy a program's buffers into one block of `size` bytes, each at its offset."""
    block = Pages(size).bytes
    for offset, buffer in buffers.items():
        block[offset : offset + buffer.size] = buffer
    return block


def _compacted(buffers: Buffers) -> Buffers:
    """Copy buffers end to end into a new block."""
    free = Pages(sum(aligned(buffer.size) for buffer in buffers.values())).bytes
    moved = {}
    for offset, buffer in buffers.items():
        moved[offset] = free[: buffer.size]
        moved[offset][:] = buffer
        free = free[aligned(buffer.size) :]
    return moved


def _fingerprint(buffer: Block) -> tuple[int, int]:
    start = max(buffer.size - FINGERPRINT_BYTES, 0) // 2
    return buffer.size, zlib.crc32(buffer[start : start + FINGERPRINT_BYTES].data)


def _are_equal(x: Block, y: Block) -> bool:
    pieces = (slice(start, start + COMPARED_BYTES) for start in range(0, x.size, COMPARED_BYTES))
    return all(np.array_equal(x[piece], y[piece]) for piece in pieces)
