"""Memory for guard mode: each buffer lies against a page that can't be touched, and holds NaN until it is written."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.errors import OptionError
from tensorglass.memory.planner import aligned
from tensorglass.system.pages import PAGE, Pages

# Repeated, this is a NaN in float16, bfloat16, float32 and float64.
NAN_PATTERN = 0x7FF1


def check_guard(guard: object) -> bool:
    if guard not in (None, "overflow", "underflow"):
        raise OptionError(f"guard should be 'overflow', 'underflow' or None, not {guard!r}.")
    return guard is not None


class GuardedMemory:
    """`buffers` are (size, alignment, dtype). For "overflow" each ends at its guard, and otherwise starts there."""

    def __init__(self, buffers: Sequence[tuple[int, int, np.dtype[Any]]], guard: str | None) -> None:
        self._buffers, unit = buffers, max([PAGE, *(alignment for _, alignment, _ in buffers)])
        self.offsets: list[int] = []
        guards = [0]
        for size, alignment, _ in buffers:
            guards.append(guards[-1] + unit + aligned(size, unit))
            self.offsets.append(guards[-1] - aligned(size, alignment) if guard == "overflow" else guards[-2] + unit)
        pages = Pages(guards[-1] + 2 * unit, may_be_huge=False)
        start = -pages.address % unit
        self.bytes, self.address = pages.bytes[start:], pages.address + start
        for at in guards:
            pages.protect(start + at, unit)
        for number in range(len(buffers)):
            self.poison(number)

    def poison(self, number: int) -> None:
        size, _, dtype = self._buffers[number]
        memory = self.bytes[self.offsets[number] :][:size]
        if dtype.name.startswith("float8"):  # The pattern's low byte is a number in these.
            memory.view(dtype)[:] = np.nan
        else:
            memory[0::2], memory[1::2] = NAN_PATTERN & 0xFF, NAN_PATTERN >> 8

    def nearest(self, address: int, among: Sequence[int]) -> tuple[int, int]:
        """Which of these buffers an address is closest to, and its place relative to that buffer's start."""

        def distance(number: int) -> int:
            place = address - self.address - self.offsets[number]
            return max(-place, place - self._buffers[number][0] + 1)

        number = min(among, key=distance)
        return number, address - self.address - self.offsets[number]
