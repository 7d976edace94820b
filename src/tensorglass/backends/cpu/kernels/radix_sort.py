"""A stable most-significant-digit radix sort, which also selects: it orders only the keys whose ranks are wanted.

A run is an array of keys, with each key's index in its row. One step of the recursion does the first of these that
applies:

- A short run is ordered by counting, for each key, those that go before it.
- If only the few least keys are wanted, those above a cheap bound are dropped.
- If all keys are equal, they are in order already.
- Otherwise the keys are counted by their leading digit, which is taken from the range that they actually span. They are
  then dealt to the buckets that hold a wanted rank, and all others are dropped.

Each digit narrows the range, so the time is linear in the number of keys whatever their values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, Value
from tensorglass.backends.cpu.builder.bytes import bit_length, mask_bits, set_bits
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.ir.sizes import Size, minimum
from tensorglass.ir.types import DType

# Counting is quadratic, but up to this many keys it costs less than one more digit.
MAX_SHORT_RUN = 32
# A run has about one bucket for each 2 ** this many keys. Neighbouring buckets are joined again into short runs.
KEYS_PER_BUCKET_BITS = 2
# With narrow vectors, buckets are still joined up to this many keys, since a call costs as much as ranking them.
MIN_JOINED_KEYS = 8
# With more bits, the cache lines that the buckets are being written to crowd L2 and the TLB.
MAX_DIGIT_BITS = 10
# The bound for the k least keys comes from this many times k groups. It then lets about 1.4 k random keys through.
GROUPS_PER_WANTED_KEY = 2
# With fewer keys in a group, finding the bound costs as much as counting digits. Its scratch runs need three.
MIN_GROUP_KEYS = 4


def counter_count(length: Size) -> Size:
    """Bound the counters that all levels of the recursion hold at once, for a row of `length` keys.

    The levels' digits share a key's 64 bits. So there are at most 7 of the widest, and 16 of any width.
    """
    return minimum(8 << MAX_DIGIT_BITS, 16 * length)


class _KeyRun(NamedTuple):
    """Keys, and the index of each in its row. The address of the indices is 0 if each is the key's own position."""

    keys: Pointer
    indices: Pointer

    def after(self, count: Integer) -> "_KeyRun":
        return _KeyRun(self.keys + count, self.indices + count)


@dataclass(frozen=True)
class _Sorter(Helper):
    """The base class of the helpers, whose first parameters are `(keys, indices, length, first, end, by_rank)`.

    For each rank `r` from `first` to before `end`, such a helper writes the index of the key of that rank to the int64
    `by_rank[r]`. That range may reach beyond the run's own ranks.
    """

    key_type: DType
    index_type: DType


@dataclass(frozen=True)
class RankSort(_Sorter):
    """A helper that sorts a run of at most `MAX_SHORT_RUN` keys."""

    @property
    def symbol(self) -> str:
        return f"rank_sort_{self.key_type}_{self.index_type}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 6) as b:
            _SortStep(b, self).count_ranks()


@dataclass(frozen=True)
class RadixSort(_Sorter):
    """A helper that sorts a run of any length.

    Its further parameters are the keys and the indices of two scratch runs of that length, of which the second may be
    the run itself, and `counter_count` counters.
    """

    @property
    def symbol(self) -> str:
        return f"radix_sort_{self.key_type}_{self.index_type}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 11) as b:
            _RadixStep(b, self).emit()


class _SortStep:
    """The emitter of what both helpers do with their run."""

    def __init__(self, b: Builder, sorter: _Sorter) -> None:
        self.b = b
        self.sorter = sorter
        keys, indices, self.length, first, end, by_rank = b.parameters[:6]
        self.run = self.run_at(keys, indices)
        self.first = b.maximum(first, 0)
        self.end = b.minimum(end, self.length)
        self.by_rank = b.pointer(by_rank)

    def run_at(self, keys: Value, indices: Value) -> _KeyRun:
        return _KeyRun(self.b.pointer(keys, self.sorter.key_type), self.b.pointer(indices, self.sorter.index_type))

    def either_indices(self) -> Iterator[Pointer | None]:
        """Emit the caller's `for` body twice: for a run with indices, which it yields, and for one without."""
        with self.b.if_else(self.b.equal(self.run.indices.address, 0)) as (implicit, explicit):
            with implicit:
                yield None
            with explicit:
                yield self.run.indices

    def index_at(self, indices: Pointer | None, at: Value, dtype: DType = DType.I64) -> Value:
        return self.b.convert(at if indices is None else indices[at], dtype)

    def count_ranks(self) -> None:
        """Sort a short run without a branch on its keys: a key's rank is the number of keys that go before it."""
        b = self.b
        keys = self.run.keys
        ranks = b.stack_array(keys.dtype, MAX_SHORT_RUN)
        with b.loop(self.length, step=b.lanes) as start:
            own_keys = keys.load(start, b.first_lanes(self.length - start))
            own_places = b.lane_indices(keys.dtype) + b.convert(start, keys.dtype)
            predecessors = b.variable(b.constant(0, keys.dtype, b.lanes))
            with b.loop(self.length) as other:
                key = keys[other]
                wins_tie = (key <= own_keys) & (b.convert(other, keys.dtype) < own_places)
                predecessors.value += b.convert((key < own_keys) | wins_tie, keys.dtype)
            ranks.store(start, predecessors.value)
        unwanted = b.stack_array(DType.I64, 1)
        for indices in self.either_indices():
            with b.loop(self.length) as at:
                rank = b.convert(ranks[at], DType.I64)
                is_wanted = b.convert(rank - self.first, DType.U64) < b.convert(self.end - self.first, DType.U64)
                address = b.where(is_wanted, (self.by_rank + rank).address, unwanted.address)
                b.pointer(address)[0] = self.index_at(indices, at)


class _Digits(NamedTuple):
    """A step's digit, which is `(key >> shift) - base`, and is less than `buckets`."""

    shift: Value
    base: Value
    buckets: Value

    def of(self, key: Value) -> Value:
        return (key.b.convert(key, DType.I64) >> self.shift) - self.base

    def least_key(self, digit: Value) -> Value:
        return (digit + self.base) << self.shift


class _RadixStep(_SortStep):
    """The emitter of one step of the radix sort's recursion."""

    def __init__(self, b: Builder, sorter: RadixSort) -> None:
        super().__init__(b, sorter)
        self.to = self.run_at(*b.parameters[6:8])
        self.spare = self.run_at(*b.parameters[8:10])
        self.counters = b.pointer(b.parameters[10], sorter.index_type)

    def emit(self) -> None:
        b = self.b
        with b.when(self.first >= self.end):
            b.return_early()
        with b.when(self.length <= MAX_SHORT_RUN):
            self.count_ranks()
            b.return_early()
        self._try_bound()
        low, high = self._extremes()
        with b.when(b.equal(low, high)):
            for indices in self.either_indices():
                with b.loop(self.end, start=self.first) as rank:
                    self.by_rank[rank] = self.index_at(indices, rank)
            b.return_early()
        digits = self._digits(low, high)
        self._count(digits)
        first_digit, end_digit = self._place_buckets(digits)
        skipped = self._counter(first_digit)
        self._deal(digits, first_digit, end_digit)
        self._sort_buckets(first_digit, end_digit, skipped, self.counters + digits.buckets)

    def _recurse(self, start: Integer, end: Value, counters: Pointer) -> None:
        """Sort the keys from `start` to before `end` in `self.to`, which have those ranks in this run."""
        run = self.to.after(start)
        wanted = (self.first - start, self.end - start, self.by_rank + start)
        self.b.call(self.sorter.symbol, *run, end - start, *wanted, *self.spare.after(start), *run, counters)

    def _try_bound(self) -> None:
        """Finish the step by dropping large keys, if only the k least are wanted and that drops most of the run.

        The keys are dealt to groups in turn. The k-th least of the groups' minima is at least the k-th least key.
        """
        b = self.b
        groups = (self.end * GROUPS_PER_WANTED_KEY + (b.lanes - 1)) // b.lanes * b.lanes
        with b.when(groups * MIN_GROUP_KEYS <= self.length):
            minima = self.to.keys + 2 * groups
            with b.loop(groups, step=b.lanes) as group:
                least = b.variable(self.run.keys.load(group))
                with b.loop(self.length // groups, start=1) as turn:
                    least.value = b.minimum(least.value, self.run.keys.load(turn * groups + group))
                minima.store(group, least.value)
            found = b.stack_array(DType.I64, 1)
            wanted = (self.end - 1, self.end, found + (1 - self.end))
            b.call(self.sorter.symbol, minima, 0, groups, *wanted, *self.to, *self.to.after(groups), self.counters)
            bound = minima[found[0]]
            kept = b.variable(0)
            for key, index in self._passing(lambda keys: keys <= bound):
                self.to.keys[kept.value] = key
                self.to.indices[kept.value] = index
                kept.value += 1
            with b.when(2 * kept.value <= self.length):
                self._recurse(0, kept.value, self.counters)
                b.return_early()

    def _passing(self, test: Callable[[Value], Value]) -> Iterator[tuple[Value, Value]]:
        """Emit the caller's `for` body as a loop over the keys that pass a `test` of vectors, each with its index."""
        b = self.b
        for indices in self.either_indices():
            with b.loop(self.length, step=b.lanes) as start:
                # The last vector overlaps the one before it in place of a masked load, which is slow on most ISAs.
                at = b.minimum(start, self.length - b.lanes)
                lanes = mask_bits(b, test(self.run.keys.load(at))) >> (start - at)
                # LLVM 22's `vector.compress` faults where it has to split a vector, so the lanes are taken one by one.
                with set_bits(b, lanes) as lane:
                    yield self.run.keys[start + lane], self.index_at(indices, start + lane, self.sorter.index_type)

    def _extremes(self) -> tuple[Value, Value]:
        """Find the least and the greatest key, as int64."""
        b = self.b
        last_vector = self.run.keys.load(self.length - b.lanes)  # It overlaps the others in place of a masked tail.
        low = b.variable(last_vector)
        high = b.variable(last_vector)
        with b.loop(self.length - b.lanes, step=b.lanes) as at:
            keys = self.run.keys.load(at)
            low.value = b.minimum(low.value, keys)
            high.value = b.maximum(high.value, keys)
        least = b.reduce_lanes(low.value, b.minimum)
        greatest = b.reduce_lanes(high.value, b.maximum)
        return b.convert(least, DType.I64), b.convert(greatest, DType.I64)

    def _digits(self, low: Value, high: Value) -> _Digits:
        """Choose the digit that cuts the range from `low` to `high` into as many buckets as suit the run's length."""
        b = self.b
        bits = b.minimum(bit_length(b, self.length) - KEYS_PER_BUCKET_BITS, MAX_DIGIT_BITS)
        shift = b.maximum(bit_length(b, high - low) - bits, 0)
        base = low >> shift
        return _Digits(shift=shift, base=base, buckets=(high >> shift) - base + 1)

    def _counter(self, digit: Integer) -> Value:
        return self.b.convert(self.counters[digit], DType.I64)

    def _count(self, digits: _Digits) -> None:
        """Count the keys of each digit."""
        b = self.b
        with b.loop(digits.buckets, step=b.lanes) as digit:
            self.counters.store(digit, 0)
        whole = self.length - self.length % b.lanes
        with b.loop(whole, step=b.lanes) as start:
            # Each addition to one counter waits for the last, so equal digits, as of ordered keys, are counted at once.
            shifted = self.run.keys.load(start) >> b.convert(digits.shift, self.sorter.key_type)
            with b.if_else(b.any(~b.equal(shifted, b.lane(shifted, 0)))) as (mixed, alike):
                with mixed:
                    for lane in range(b.lanes):
                        self.counters[digits.of(self.run.keys[start + lane])] += 1
                with alike:
                    self.counters[digits.of(self.run.keys[start])] += b.lanes
        with b.loop(self.length, start=whole) as at:
            self.counters[digits.of(self.run.keys[at])] += 1

    def _place_buckets(self, digits: _Digits) -> tuple[Value, Value]:
        """Turn each count into its bucket's first rank, and give the range of the digits that have a wanted rank."""
        b = self.b
        total = b.variable(0)
        first_digit = b.variable(0)
        end_digit = b.variable(1)
        with b.loop(digits.buckets) as digit:
            following = total.value + self._counter(digit)
            self.counters[digit] = b.convert(total.value, self.sorter.index_type)
            total.value = following
            first_digit.value += b.convert(following <= self.first, DType.I64)
            end_digit.value += b.convert(following < self.end, DType.I64)
        return first_digit.value, end_digit.value

    def _deal(self, digits: _Digits, first_digit: Value, end_digit: Value) -> None:
        """Move the keys of a range of digits to their buckets in `self.to`. Their counters then have the ends."""
        b = self.b
        low = b.convert(digits.least_key(first_digit), self.sorter.key_type)
        high = b.convert(digits.least_key(end_digit) - 1, self.sorter.key_type)
        for key, index in self._passing(lambda keys: (keys >= low) & (keys <= high)):
            digit = digits.of(key)
            place = self._counter(digit)
            self.counters[digit] = b.convert(place + 1, self.sorter.index_type)
            for array in self.to:  # The hardware can't follow so many streams.
                array.prefetch(place + CACHE_LINE // array.dtype.size)
            self.to.keys[place] = key
            self.to.indices[place] = index

    def _sort_buckets(self, first_digit: Value, end_digit: Value, first_rank: Value, counters: Pointer) -> None:
        """Sort the buckets of a range of digits. Neighbours that fit in one vector together are sorted as one run."""
        b = self.b
        start = b.variable(first_rank)
        end = b.variable(first_rank)
        with b.loop(end_digit, start=first_digit) as digit:
            bucket_end = self._counter(digit)
            with b.when(bucket_end - start.value > max(b.lanes, MIN_JOINED_KEYS)):
                self._recurse(start.value, end.value, counters)
                start.value = end.value
            end.value = bucket_end
        self._recurse(start.value, end.value, counters)
