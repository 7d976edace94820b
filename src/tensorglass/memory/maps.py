"""The memory map: the offset, size and lifetime of each named buffer in one block of memory."""

import difflib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.errors import PlanError, UnknownKey
from tensorglass.memory import pictures
from tensorglass.memory.planner import Lifetime, peak_live_bytes

# A path of any depth. Anything else stands for a path of one part.
Key = tuple[Hashable, ...]


def as_key(key: Hashable) -> Key:
    """Normalize a key to a tuple, and raise `PlanError` if it is not hashable."""
    try:
        hash(key)
    except TypeError:
        raise PlanError(f"A key should be a string, a number or a tuple of them, not {key!r}.") from None
    return key if isinstance(key, tuple) else (key,)


@dataclass(frozen=True)
class Entry:
    """One buffer of a memory map: `size` bytes at `offset`, in use from step `live[0]` to just before `live[1]`."""

    key: Key
    offset: int
    size: int
    alignment: int
    dtype: np.dtype[Any]
    live: Lifetime

    @property
    def name(self) -> str:
        """The key's parts, joined by slashes."""
        return "/".join(map(str, self.key))


class MemoryMap:
    """The layout of named buffers in one block of memory. Iterating gives the entries.

    The block needs `size` bytes, at an address that is a multiple of `alignment`.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = {entry.key: entry for entry in entries}
        self.size = max((entry.offset + entry.size for entry in self), default=0)
        self.alignment = max((entry.alignment for entry in self), default=1)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Hashable) -> bool:
        return as_key(key) in self._entries

    def get(self, key: Hashable) -> Entry:
        """Return the entry for `key`, or raise `UnknownKey` with the most similar key as a suggestion."""
        if key not in self:
            names = {entry.name: entry.key for entry in self}
            close = difflib.get_close_matches("/".join(map(str, as_key(key))), names, 1)
            suggestion = f" Did you mean {names[close[0]]}?" if close else ""
            raise UnknownKey(f"Nothing is booked as {as_key(key)}.{suggestion}")
        return self._entries[as_key(key)]

    @property
    def lower_bound(self) -> int:
        """The most bytes that are live at once."""
        return peak_live_bytes((*entry.live, entry.size) for entry in self)

    def peak(self) -> tuple[int, list[Entry]]:
        """Return the first step at which the most bytes are live, and the entries live then, the largest first."""
        changes = sorted(change for x in self for change in ((x.live[0], x.size), (x.live[1], -x.size)))
        step = 0
        if changes:
            live_bytes = np.cumsum([size for _, size in changes])
            step, _ = changes[int(live_bytes.argmax())]
        entries = [entry for entry in self if entry.live[0] <= step < entry.live[1] and entry.size]
        return step, sorted(entries, key=lambda entry: -entry.size)

    def table(self) -> str:
        """Format the buffers that are live at the peak as a text table."""
        step, entries = self.peak()
        lines = [
            f"{self.lower_bound:,} of {self.size:,} bytes are live at step {step}",
            f"{'bytes':>15} {'offset':>15} {'steps':>11}  buffer",
        ]
        for entry in entries:
            steps = f"{entry.live[0]}-{entry.live[1] - 1}"
            lines.append(f"{entry.size:15,} {entry.offset:15,} {steps:>11}  {entry.name}")
        return "\n".join(lines)

    def svg(self) -> str:
        """Draw the map as an SVG image, with steps along the x axis and offsets along the y axis."""
        step, entries = self.peak()
        at_peak = {entry.key for entry in entries}
        boxes = [
            pictures.Box(x.name, first=x.live[0], end=x.live[1], offset=x.offset, size=x.size, at_peak=x.key in at_peak)
            for x in self
            if x.size
        ]
        return pictures.draw(boxes, self.size, self.lower_bound, step)

    _repr_svg_ = svg
    __repr__ = table
