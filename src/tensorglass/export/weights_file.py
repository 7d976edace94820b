"""Writes an export's file of weights: a stamp, each variant's packed weights and initial state, and the stamp again.

Targets pack a matrix in different ways, and repacking at the start would mean reading it all. So the file holds each
packing, of which a process touches only its own, and holds once whatever is the same for several, such as a table.

The stamp is a magic number and a digest of the contents. The library has a copy, and so can tell its own file, whole,
from any other by the two stamps and the size.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from tensorglass.export.variants import ExportVariant
from tensorglass.ir.sizes import typical
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.program.abi import WORD
from tensorglass.program.program import Program, Storage
from tensorglass.weights.store import Block

MAGIC = b"\x89TGWGHT\n"
STAMP_BYTES = ALIGNMENT
# Linux caches a large, aligned write in huge pages, which spare the TLB when weights stream by.
_WRITE_BYTES = 8 << 20


@dataclass(frozen=True)
class PlacedVariant:
    """A variant whose `program` has each weight's offset in the file."""

    variant: ExportVariant
    program: Program
    state_offset: int


@dataclass(frozen=True)
class WeightsFile:
    """What the library has to know of the file that was written."""

    variants: list[PlacedVariant]
    stamp: bytes
    size: int
    checksum: int


def write_weights(file: BinaryIO, variants: Sequence[ExportVariant]) -> WeightsFile:
    writer = WeightsWriter(file)
    placed = [_place(writer, variant) for variant in variants]
    stamp = writer.finish()
    return WeightsFile(placed, stamp, writer.size, writer.checksum)


def _place(writer: "WeightsWriter", variant: ExportVariant) -> PlacedVariant:
    """Write the weights that a variant's steps read, in the order of its block, and then its state."""
    program = variant.program
    block = variant.instance.weight_block()
    buffers = list(program.buffers)
    read = {n for step in program.steps for n in step.buffers if buffers[n].storage is Storage.WEIGHT}
    for n in sorted(read, key=lambda n: (buffers[n].offset, n)):
        start = buffers[n].offset
        buffers[n] = replace(buffers[n], offset=writer.add(block[start : start + typical(buffers[n].type.nbytes)]))
    return PlacedVariant(variant, replace(program, buffers=tuple(buffers)), writer.add(variant.instance.state_block))


class WeightsWriter:
    """Writes each distinct block once, and keeps a checksum that is cheap for generated code to test."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pending = bytearray(STAMP_BYTES)  # The first stamp is known only at the end.
        self._offsets: dict[bytes, int] = {}  # By each block's digest.
        self.size = STAMP_BYTES
        self.checksum = 0

    def add(self, block: Block) -> int:
        """Give the offset of a block with these contents, and write one if there is none."""
        digest = hashlib.sha256(block.data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            for start in range(0, block.size, _WRITE_BYTES):
                self._append(block[start : start + _WRITE_BYTES].data)
            self._append(memoryview(bytes(-block.size % ALIGNMENT)))
        return self._offsets[digest]

    def finish(self) -> bytes:
        """Write the rest and both stamps, and give the stamp."""
        self._flush(len(self._pending))
        stamp = (MAGIC + hashlib.sha256(b"".join(self._offsets)).digest()).ljust(STAMP_BYTES, b"\0")
        self._file.write(stamp)
        self.size += STAMP_BYTES
        self._file.seek(0)
        self._file.write(stamp)
        return stamp

    def _append(self, data: memoryview) -> None:
        self._pending += data
        self.size += len(data)
        if len(self._pending) >= _WRITE_BYTES:
            self._flush(_WRITE_BYTES)

    def _flush(self, size: int) -> None:
        """Write the first `size` pending bytes. Each word counts with an odd factor, so any change of one shows."""
        first_word = (self.size - len(self._pending)) // WORD
        chunk = self._pending[:size]
        del self._pending[:size]
        words = np.frombuffer(chunk, np.uint64)
        factors = np.arange(2 * first_word + 1, 2 * (first_word + len(words)), 2, dtype=np.uint64)
        self.checksum = (self.checksum + int(np.dot(words ^ (words >> np.uint64(32)), factors))) % 2**64
        self._file.write(chunk)
