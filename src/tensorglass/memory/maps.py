"""Where each named buffer lies in one block of memory."""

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
    try:
        hash(key)
    except TypeError:
        raise PlanError(f"A key should be a string, a number or a tuple of them, not {key!r}.") from None
    return key if isinstance(key, tuple) else (key,)


@dataclass(frozen=True)
class Entry:
    """`size` bytes at `offset`, which are in use from the first step of `live` to before its second."""

    key: Key
    offset: int
    size: int
    alignment: int
    dtype: np.dtype[Any]
    live: Lifetime

    @property
    def name(self) -> str:
        return "/".join(map(str, self.key))


class MemoryMap:
    """Iterating gives the entries. `size` holds them all, in a block whose address is a multiple of `alignment`."""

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
        if key not in self:
            names = {entry.name: entry.key for entry in self}
            close = difflib.get_close_matches("/".join(map(str, as_key(key))), names, 1)
            raise UnknownKey(
                f"Nothing is booked as {as_key(key)}." + "".join(f" Did you mean {names[x]}?" for x in close)
            )
        return self._entries[as_key(key)]

    @property
    def lower_bound(self) -> int:
        """The most bytes that are live at once."""
        return peak_live_bytes((*entry.live, entry.size) for entry in self)

    def peak(self) -> tuple[int, list[Entry]]:
        """The first step at which most bytes are live, and what is live then, the largest first."""
        changes = sorted(change for x in self for change in ((x.live[0], x.size), (x.live[1], -x.size)))
        step = changes[int(np.cumsum([size for _, size in changes]).argmax())][0] if changes else 0
        return step, sorted((x for x in self if x.live[0] <= step < x.live[1] and x.size), key=lambda x: -x.size)

    def table(self) -> str:
        """What is live at the peak."""
        step, entries = self.peak()
        rows = [f"{x.size:15,} {x.offset:15,} {f'{x.live[0]}-{x.live[1] - 1}':>11}  {x.name}" for x in entries]
        title = f"{self.lower_bound:,} of {self.size:,} bytes are live at step {step}"
        return "\n".join([title, f"{'bytes':>15} {'offset':>15} {'steps':>11}  buffer", *rows])

    def svg(self) -> str:
        """A picture, with the steps across and the offsets up."""
        step, entries = self.peak()
        at_peak = {entry.key for entry in entries}
        boxes = [pictures.Box(x.name, *x.live, x.offset, x.size, x.key in at_peak) for x in self if x.size]
        return pictures.draw(boxes, self.size, self.lower_bound, step)

    _repr_svg_ = svg
    __repr__ = table
