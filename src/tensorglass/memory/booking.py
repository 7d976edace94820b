"""Booking memory before it is needed, and handing it out afterwards.

A `Registry` is the ledger. A `Registrar` writes to it under a path, and a `Grantor` reads it under a path.
"""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorglass.errors import PlanError, ViewError
from tensorglass.ir.sizes import Expr, Size, typical
from tensorglass.memory.guards import GuardedMemory, check_guard
from tensorglass.memory.maps import Entry, Key, MemoryMap, as_key
from tensorglass.memory.planner import Lifetime, aligned, check_alignment, plan, stack
from tensorglass.memory.views import View, element_type, view
from tensorglass.system.pages import Pages


@dataclass(frozen=True)
class Booking:
    """A kernel's sizes may be symbolic. With no lifetime, a booking is always live."""

    size: Size
    dtype: np.dtype[Any]
    alignment: int
    preferred: int
    live: Lifetime | None


class Registry:
    def __init__(self) -> None:
        self._bookings: dict[Key, Booking] = {}
        self._map: MemoryMap | None = None

    def registrar(self, *prefix: Hashable) -> Registrar:
        return Registrar(self, prefix)

    def grantor(self, memory: Any = None, guard: str | None = None) -> Grantor:
        return Grantor(self.map, memory, guard)

    @property
    def map(self) -> MemoryMap:
        """Where everything that is booked so far lies."""
        if self._map is None:
            self._map = MemoryMap(self._place())
        return self._map

    @property
    def size(self) -> int:
        return self.map.size

    def get(self, key: Hashable) -> Entry:
        return self.map.get(key)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.map)

    def __len__(self) -> int:
        return len(self._bookings)

    def _add(self, bookings: dict[Key, Booking]) -> None:
        for key in bookings:
            if key in self._bookings:
                raise PlanError(f"{key} is booked twice. Book it under another key, or under a prefix of its own.")
        self._bookings |= bookings
        self._map = None

    def _place(self) -> Iterator[Entry]:
        """What is always live goes end to end, in the order of booking. The rest share the space above by liveness."""
        passing = {key: (*x.live, typical(x.size)) for key, x in self._bookings.items() if x.live}
        always = min((x[0] for x in passing.values()), default=0), max((x[1] for x in passing.values()), default=1)
        offsets, end = {}, 0
        for key, booking in self._bookings.items():
            if key not in passing:
                offsets[key] = aligned(end, booking.preferred) if booking.size else 0
                end = max(end, offsets[key] + typical(booking.size))
        steps = {step: n for n, step in enumerate(sorted({*always, *(s for x in passing.values() for s in x[:2])}))}

        def dropped(keys: list[Key]) -> tuple[int, dict[Key, int]]:
            lifetimes = [(0, len(steps)), *((steps[passing[key][0]], steps[passing[key][1]]) for key in keys)]
            alignments = [1, *(self._bookings[key].preferred for key in keys)]
            places, top = stack(lifetimes, [end, *(passing[key][2] for key in keys)], alignments)
            return top, dict(zip(keys, places[1:], strict=True))

        # The plan knows no alignments. Where they differ much, putting the strictest lowest wastes less than its order.
        planned = sorted(passing, key=dict(zip(passing, plan(passing.values(), 1).offsets, strict=True)).__getitem__)
        strictest_first = sorted(planned, key=lambda key: -self._bookings[key].preferred)
        offsets |= min(dropped(planned), dropped(strictest_first), key=lambda result: result[0])[1]
        for key, x in self._bookings.items():
            yield Entry(key, offsets[key], typical(x.size), x.alignment, x.dtype, x.live or always)


def bookings_in(registry: Registry) -> dict[Key, Booking]:
    """For the compiler, which places a kernel's bookings in the engine's arena."""
    return registry._bookings


class Registrar:
    def __init__(self, registry: Registry, prefix: Key) -> None:
        self.registry, self.prefix = registry, as_key(prefix)

    def nested(self, *prefix: Hashable) -> Registrar:
        return Registrar(self.registry, (*self.prefix, *prefix))

    @property
    def size(self) -> int:
        """Of the whole registry."""
        return self.registry.size

    def book(
        self,
        key: Hashable,
        count: Size,
        element: Any = 1,
        alignment: int | None = None,
        preferred: int | None = None,
        live: Lifetime | None = None,
    ) -> None:
        """Book `count` elements. `element` is a dtype, or a size in bytes.

        Args:
            alignment: What the address must be a multiple of. By default, the element's size.
            preferred: What the offset is a multiple of, for speed. Guard mode ignores it.
            live: The first step and the end step. Bookings that are never live together may share memory.
        """
        path = self._path(key)
        if not isinstance(count, Expr):
            count = _whole_number(count, f"The count of {path}")
        dtype = None if isinstance(element, numbers.Number) else _as_dtype(element)
        width = _whole_number(element, f"The element size of {path}") if dtype is None else dtype.itemsize
        required = check_alignment((width & -width or 1) if alignment is None else alignment)
        wanted = max(required, check_alignment(required if preferred is None else preferred))
        booking = Booking(
            count * width, np.dtype(np.uint8) if dtype is None else dtype, required, wanted, _lifetime(live)
        )
        self.registry._add({path: booking})

    def book_registry(self, key: Hashable, registry: Registry, live: Lifetime | None = None) -> None:
        """Book all that `registry` holds, under `key`. If `live` is given, it replaces their own lifetimes."""
        if not isinstance(registry, Registry):
            raise PlanError(f"book_registry takes a Registry, not a {type(registry).__name__}.")
        path, span = self._path(key), _lifetime(live)
        self.registry._add({(*path, *k): replace(x, live=span or x.live) for k, x in registry._bookings.items()})

    def _path(self, key: Hashable) -> Key:
        return (*self.prefix, *as_key(key))


def _whole_number(value: Any, what: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise PlanError(f"{what} should be a whole number that is not negative, not {value!r}.")
    return int(value)


def _lifetime(live: Any) -> Lifetime | None:
    match live:
        case None:
            return None
        case (numbers.Integral() as first, numbers.Integral() as end) if int(first) < int(end):
            return int(first), int(end)
    raise PlanError(f"live should be a first step and a later end step, not {live!r}.")


def _as_dtype(element: Any) -> np.dtype[Any]:
    try:
        return element_type(element)
    except ViewError as error:
        raise PlanError(f"An element should be a dtype or a size in bytes. {error}") from None


class Grantor:
    """Hands out a map's entries as views of `memory`, which is anything that `tg.view` takes, on any device.

    With no memory it allocates its own. With `guard`, each entry then lies against a protected page, filled with NaN.
    """

    def __init__(self, map: MemoryMap, memory: Any = None, guard: str | None = None) -> None:
        if not isinstance(map, MemoryMap):
            raise PlanError(f"A Grantor takes a MemoryMap, such as registry.map, not a {type(map).__name__}.")
        self.map = map
        self.prefix: Key = ()
        self._offsets = {entry.key: entry.offset for entry in map}
        if check_guard(guard):
            if memory is not None:
                raise PlanError("Guard mode needs pages of its own. Give it no memory.")
            guarded = GuardedMemory([(entry.size, entry.alignment, entry.dtype) for entry in map], guard)
            self._offsets, memory = dict(zip(self._offsets, guarded.offsets, strict=True)), guarded.bytes
        elif memory is None:
            pages = Pages(map.size + map.alignment)
            memory = pages.bytes[-pages.address % map.alignment :][: map.size]
        self.memory: View = view(memory)
        if self.memory.read_only or not self.memory.is_contiguous:
            raise PlanError("The memory should be writable and contiguous.")
        if self.memory.nbytes < map.size:
            raise PlanError(f"The bookings need {map.size:,} bytes, but the memory has {self.memory.nbytes:,}.")
        if self.memory.address % map.alignment and not guard:
            raise PlanError(
                f"The memory should start at a multiple of {map.alignment} bytes, not at {self.memory.address:#x}."
            )

    def nested(self, *prefix: Hashable) -> Grantor:
        inner = object.__new__(Grantor)
        vars(inner).update(vars(self), prefix=(*self.prefix, *prefix))
        return inner

    def get(self, key: Hashable) -> View:
        """A flat view, which can't grow past its slot."""
        entry = self.map.get((*self.prefix, *as_key(key)))
        return self.memory.slot(self._offsets[entry.key], entry.size, entry.dtype)

    def __iter__(self) -> Iterator[tuple[Key, View]]:
        """The entries under this grantor's path, by the rest of theirs."""
        depth = len(self.prefix)
        return ((x.key[depth:], self.get(x.key[depth:])) for x in self.map if x.key[:depth] == self.prefix)
