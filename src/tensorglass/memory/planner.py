"""Places buffers in one arena so that those that are alive together don't overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

# The steps in which a buffer is alive: the first, and the one after the last.
Lifetime = tuple[int, int]
ALIGNMENT = 64  # A cache line, and the widest vector.


@dataclass(frozen=True)
class Plan:
    offsets: list[int]
    size: int


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def plan(buffers: Sequence[tuple[int, int, int]], alignment: int = ALIGNMENT) -> Plan:
    """Place `(first step, end step, size)`s, the largest first, each in the lowest gap that holds it."""
    offsets = [0] * len(buffers)
    occupied: dict[int, list[tuple[int, int]]] = {}
    for n in sorted(range(len(buffers)), key=lambda n: -buffers[n][2]):
        first, end, size = buffers[n]
        for low, high in sorted({span for step in range(first, end) for span in occupied.get(step, ())}):
            if offsets[n] + size <= low:
                break
            offsets[n] = max(offsets[n], aligned(high, alignment))
        for step in range(first, end):
            occupied.setdefault(step, []).append((offsets[n], offsets[n] + size))
    return Plan(offsets, max((offset + size for offset, (_, _, size) in zip(offsets, buffers, strict=True)), default=0))


def stack(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> Plan:
    """Drop the buffers, in order, each onto those before it.

    Given the order of a plan's offsets, this keeps which buffer lies above which, and is valid for any sizes.
    """
    heights = [0] * max((end for _, end in lifetimes), default=0)
    offsets = []
    for (first, end), size in zip(lifetimes, sizes, strict=True):
        offsets.append(max(heights[first:end]))
        heights[first:end] = [offsets[-1] + aligned(size)] * (end - first)
    return Plan(offsets, max(heights, default=0))


def peak_live_bytes(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> int:
    """No plan can be smaller than this."""
    live = [0] * max((end for _, end in lifetimes), default=0)
    for (first, end), size in zip(lifetimes, sizes, strict=True):
        live[first:end] = [total + size for total in live[first:end]]
    return max(live, default=0)
