"""Gathers a block of visible keys, and packs their rows of K and V for Winograd's inner product.

Both become panels `[step, TILE]`. A panel of K has a key in each lane, and a panel of V has a feature in each.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, StackSlot, Value
from tensorglass.backends.cpu.kernels.attention.hidden_keys import KeyRows, are_finite
from tensorglass.backends.cpu.kernels.attention.queries import QueryTiles
from tensorglass.backends.cpu.kernels.inner_product import scales_between, sum_up, zeros
from tensorglass.ir.pairing import TILE
from tensorglass.ir.sizes import ceil_divide, minimum
from tensorglass.ir.types import DType

F32 = DType.F32
# A multiple of `TILE`. A tile's scores take half of the L1 cache. Longer blocks are no faster, and are less accurate.
BLOCK_KEYS = 256
# Each feature of V is scaled to about this mean magnitude. Beside weights of up to 1, that makes the errors smallest.
VALUE_SIZE = 0.125
# A feature is paired if its root mean square is within this factor of `VALUE_SIZE`. A larger one has outliers, or is
# mostly zeros, and would add their rounding errors to the queries that don't attend to them.
MAX_VALUE_SPREAD = 4


class ValueTerm(IntEnum):
    """What precedes a panel of V, for each of its features."""

    CORRECTION = 0
    INVERSE_SCALE = 1
    MAY_PAIR = 2  # 1 or 0.


class KeyNorms(NamedTuple):
    """The mean and the largest of the keys' sums of squares."""

    mean: Value
    largest: Value


class PairedBlock:
    """The scratch space of one block of keys, and the emitter of the loops that fill it."""

    def __init__(self, tiles: QueryTiles) -> None:
        frame = tiles.frame
        kernel = tiles.kernel
        self.b = tiles.b
        self.tiles = tiles
        self.capacity = minimum(ceil_divide(kernel.key.extent, TILE) * TILE, BLOCK_KEYS)
        self.positions = frame.book("positions", self.capacity, DType.I64)
        self.biases = frame.book("biases", self.capacity)
        self.key_corrections = frame.book("corrections", self.capacity)
        self._keys = frame.book("keys", self.capacity * kernel.feature.extent)
        self._values = frame.book("values", (self.capacity + len(ValueTerm)) * kernel.value_feature.extent)

        first_key = tiles.origin | {kernel.key: 0}
        self._k = KeyRows(frame.at(kernel.k, first_key), frame.stride(kernel.k, kernel.key), tiles.features)
        self._v = KeyRows(frame.at(kernel.v, first_key), frame.stride(kernel.v, kernel.key), tiles.value_features)

    def each_key_panel(self, keys: Value) -> Iterator[tuple[Value, Pointer]]:
        """Emit the caller's `for` body as a loop over the panels of K, and yield the first key and the panel."""
        with self.b.loop(keys, step=TILE) as first:
            yield first, self._keys + first * self.tiles.features

    def each_value_panel(self) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """Emit the caller's `for` body as a loop over the panels of V. Yield the first feature, panel and terms."""
        with self.b.loop(self.tiles.value_features, step=TILE) as first:
            terms = self._values + first * self.tiles.frame.size(self.capacity + len(ValueTerm))
            yield first, terms + len(ValueTerm) * TILE, terms

    def gather(self, next_key: StackSlot, end_key: Integer) -> Value:
        """List up to a block of keys and their biases, from `next_key` on, and return how many. `next_key` moves on.

        A hidden key is left out, unless it is not finite: that makes the result NaN whatever the mask says.
        """
        b = self.b
        kernel = self.tiles.kernel
        count = b.variable(0)
        with b.forever() as break_if:
            key = next_key.value
            break_if((key >= end_key) | (count.value >= BLOCK_KEYS))
            bias = b.constant(0, F32)
            if kernel.mask is not None:
                bias = self.tiles.frame.at(kernel.mask, self.tiles.origin | {kernel.key: key})[0]
            self.positions[count.value] = key
            self.biases[count.value] = bias
            count.value += 1
            next_key.value += 1
            with b.when(b.equal(bias, -math.inf), likely=False):
                count.value -= b.convert(are_finite(b, (self._k, self._v), key, 1), DType.I64)

        keys = count.value
        with b.loop((keys + (TILE - 1)) & -TILE, start=keys) as padding:
            self.positions[padding] = self.positions[keys - 1]
            self.biases[padding] = -math.inf
        return keys

    def pack_keys(self, keys: Value) -> KeyNorms:
        """Transpose the listed rows of K into panels, and compute their corrections."""
        b = self.b
        total = zeros(b)
        largest = zeros(b)
        for first, panel in self.each_key_panel(keys):
            with b.loop(self.tiles.features, step=TILE) as feature:
                rows = [self._k.row((self.positions + first)[n]).load(feature) for n in range(TILE)]
                for n, column in enumerate(b.transpose(rows)):
                    (panel + feature * TILE).store(n * TILE, column)
            squares, correction = sum_up(b, panel, self.tiles.features)
            self.key_corrections.store(first, correction)
            total.value += b.where(b.first_lanes(keys - first), squares, 0)
            largest.value = b.maximum(squares, largest.value)
        mean = b.reduce_lanes(total.value, Value.__add__) / b.convert(keys, F32)
        return KeyNorms(mean, b.reduce_lanes(largest.value, b.maximum))

    def pack_values(self, keys: Value) -> None:
        """Copy the listed rows of V into panels, scale each feature by a power of two, and fill in the `ValueTerm`s."""
        b = self.b
        count = b.convert(keys, F32)
        for first, panel, terms in self.each_value_panel():
            magnitudes = zeros(b)
            with b.loop(keys) as key:
                x = self._v.row(self.positions[key]).load(first)
                panel.store(key * TILE, x)
                magnitudes.value += b.intrinsic("fabs", x)
            mean = magnitudes.value / count
            scales = scales_between(b, mean * mean, b.constant(VALUE_SIZE**2, F32))
            squares, correction = sum_up(b, panel, keys, scales)

            is_zero = b.equal(magnitudes.value, 0)
            spread = squares / (count * VALUE_SIZE**2)
            is_even = (spread >= MAX_VALUE_SPREAD**-2) & (spread <= MAX_VALUE_SPREAD**2)
            terms.store(ValueTerm.CORRECTION * TILE, correction)
            terms.store(ValueTerm.INVERSE_SCALE * TILE, b.where(is_zero, 0, 1 / scales))
            terms.store(ValueTerm.MAY_PAIR * TILE, b.convert(is_even | is_zero, F32))
