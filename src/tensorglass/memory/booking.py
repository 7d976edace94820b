"""Reserves ("books") named buffers before any memory exists, and later hands them out as views of one block.

A `Registry` holds the bookings. A `Registrar` adds bookings to it, and a `Grantor` gives out their memory. Keys are
paths, and both of those can work under a prefix, so that components need not know each other's keys.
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
    """A request for one buffer, which has no offset yet."""

    size: Size  # In bytes. A kernel's may be symbolic.
    dtype: np.dtype[Any]
    alignment: int  # What the address must be a multiple of.
    preferred: int  # What the offset is a multiple of, for speed.
    live: Lifetime | None  # None means always.


class Registry:
    """A collection of bookings by key, which lays them out in one block. Iterating gives the layout's entries."""

    def __init__(self) -> None:
        self._bookings: dict[Key, Booking] = {}
        self._map: MemoryMap | None = None

    def registrar(self, *prefix: Hashable) -> Registrar:
        """Return a registrar that books in this registry, under keys that start with `prefix`."""
        return Registrar(self, prefix)

    def grantor(self, memory: Any = None, guard: str | None = None) -> Grantor:
        """Return a grantor that hands out the bookings so far from `memory`, or else from memory of its own."""
        return Grantor(self.map, memory, guard)

    @property
    def map(self) -> MemoryMap:
        """The layout of everything that is booked so far."""
        if self._map is None:
            self._map = MemoryMap(self._place())
        return self._map

    @property
    def size(self) -> int:
        """The bytes needed to hold all the bookings."""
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
        """Assign an offset to every booking.

        Those that are always live go end to end, in the order of booking. The rest share the space above by liveness.
        """
        lifetimes = {key: booking.live for key, booking in self._bookings.items() if booking.live}
        first_step = min((first for first, _ in lifetimes.values()), default=0)
        end_step = max((end for _, end in lifetimes.values()), default=1)
        offsets = {}
        permanent_bytes = 0
        for key, booking in self._bookings.items():
            if key not in lifetimes:
                offsets[key] = aligned(permanent_bytes, booking.preferred) if booking.size else 0
                permanent_bytes = max(permanent_bytes, offsets[key] + typical(booking.size))
        if lifetimes:
            offsets |= self._place_temporaries(lifetimes, permanent_bytes)
        for key, booking in self._bookings.items():
            yield Entry(
                key=key,
                offset=offsets[key],
                size=typical(booking.size),
                alignment=booking.alignment,
                dtype=booking.dtype,
                live=booking.live or (first_step, end_step),
            )

    def _place_temporaries(self, lifetimes: dict[Key, Lifetime], base: int) -> dict[Key, int]:
        """Assign offsets from `base` up to the bookings that have `lifetimes`, sharing memory where those allow it."""
        sizes = {key: typical(self._bookings[key].size) for key in lifetimes}
        # `stack` keeps a height for every step, so the steps are renumbered without gaps.
        steps = sorted({step for lifetime in lifetimes.values() for step in lifetime})
        step_numbers = {step: n for n, step in enumerate(steps)}
        renumbered = {key: (step_numbers[first], step_numbers[end]) for key, (first, end) in lifetimes.items()}

        def stack_in_order(keys: list[Key]) -> tuple[int, dict[Key, int]]:
            # The first buffer stands for all that lies below `base`.
            offsets, top = stack(
                lifetimes=[(0, len(steps)), *(renumbered[key] for key in keys)],
                sizes=[base, *(sizes[key] for key in keys)],
                alignments=[1, *(self._bookings[key].preferred for key in keys)],
            )
            return top, dict(zip(keys, offsets[1:], strict=True))

        # The plan knows no alignments. Where they differ much, putting the strictest lowest wastes less than its order.
        unaligned_plan = plan([(*lifetimes[key], sizes[key]) for key in lifetimes], alignment=1)
        planned_offsets = dict(zip(lifetimes, unaligned_plan.offsets, strict=True))
        planned_order = sorted(lifetimes, key=planned_offsets.__getitem__)
        strictest_first = sorted(planned_order, key=lambda key: -self._bookings[key].preferred)
        _, best = min(stack_in_order(planned_order), stack_in_order(strictest_first), key=lambda result: result[0])
        return best


def bookings_in(registry: Registry) -> dict[Key, Booking]:
    """Return a registry's bookings without placing them, so that the compiler can place them in an engine's arena."""
    return registry._bookings


class Registrar:
    """A handle that adds bookings to a registry, under keys that start with `prefix`."""

    def __init__(self, registry: Registry, prefix: Key) -> None:
        self.registry = registry
        self.prefix = as_key(prefix)

    def nested(self, *prefix: Hashable) -> Registrar:
        """Return a registrar for the same registry whose prefix is this one's followed by `prefix`."""
        return Registrar(self.registry, (*self.prefix, *prefix))

    @property
    def size(self) -> int:
        """The bytes needed by the whole registry, not only by the bookings under this prefix."""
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
            alignment: What the address must be a multiple of. By default, the largest power of two that divides the
                element's size.
            preferred: What the offset is a multiple of, for speed. Guard mode ignores it.
            live: The first step and the end step. Bookings that are never live together may share memory.
        """
        path = self._path(key)
        if not isinstance(count, Expr):
            count = _whole_number(count, f"The count of {path}")
        dtype: np.dtype[Any]
        if isinstance(element, numbers.Number):
            dtype = np.dtype(np.uint8)
            element_size = _whole_number(element, f"The element size of {path}")
        else:
            dtype = _as_dtype(element)
            element_size = dtype.itemsize
        if alignment is None:
            alignment = (element_size & -element_size) or 1
        alignment = check_alignment(alignment)
        preferred = alignment if preferred is None else max(alignment, check_alignment(preferred))
        booking = Booking(
            size=count * element_size, dtype=dtype, alignment=alignment, preferred=preferred, live=_lifetime(live)
        )
        self.registry._add({path: booking})

    def book_registry(self, key: Hashable, registry: Registry, live: Lifetime | None = None) -> None:
        """Book all that `registry` holds, under `key`. If `live` is given, it replaces their own lifetimes."""
        if not isinstance(registry, Registry):
            raise PlanError(f"book_registry takes a Registry, not a {type(registry).__name__}.")
        path = self._path(key)
        lifetime = _lifetime(live)
        bookings = {}
        for inner_key, booking in registry._bookings.items():
            bookings[(*path, *inner_key)] = replace(booking, live=lifetime or booking.live)
        self.registry._add(bookings)

    def _path(self, key: Hashable) -> Key:
        return (*self.prefix, *as_key(key))


def _whole_number(value: Any, what: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise PlanError(f"{what} should be a whole number that is not negative, not {value!r}.")
    return int(value)


def _lifetime(live: Any) -> Lifetime | None:
    """Validate a `live` argument, which is None or a first step and a later end step."""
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
    """A memory map bound to a block of memory, which hands out each of the map's entries as a view.

    `memory` is anything that `tg.view` takes, on any device. With none, the grantor allocates its own. With `guard`,
    each entry then lies next to a protected page, and starts out filled with NaN.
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
            self._offsets = dict(zip(self._offsets, guarded.offsets, strict=True))
            memory = guarded.bytes
        elif memory is None:
            pages = Pages(map.size + map.alignment)
            start = -pages.address % map.alignment
            memory = pages.bytes[start : start + map.size]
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
        """Return a grantor for the same memory whose prefix is this one's followed by `prefix`."""
        inner = object.__new__(Grantor)
        vars(inner).update(vars(self), prefix=(*self.prefix, *prefix))
        return inner

    def get(self, key: Hashable) -> View:
        """Return a flat view of the memory that is booked under `key`. The view can't grow past that slot."""
        entry = self.map.get((*self.prefix, *as_key(key)))
        return self.memory.slot(self._offsets[entry.key], entry.size, entry.dtype)

    def __iter__(self) -> Iterator[tuple[Key, View]]:
        """Yield the key and the view of each entry under this grantor's prefix, with the prefix removed."""
        depth = len(self.prefix)
        keys = (entry.key[depth:] for entry in self.map if entry.key[:depth] == self.prefix)
        return ((key, self.get(key)) for key in keys)
