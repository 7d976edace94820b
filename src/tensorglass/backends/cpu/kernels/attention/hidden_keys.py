"""Finds the blocks of keys, and the ends of blocks, that attention's mask hides from a whole tile of queries.

Padding, a sliding window, packed sequences and a causal mask that is given as a tensor all hide such runs. A hidden key
has a weight of exactly zero, so leaving it out changes no bit of the result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.attention.queries import QueryTile, QueryTiles
from tensorglass.ir.sizes import stride_along
from tensorglass.ir.types import DType

# Keys are skipped if one in this many is hidden. Fewer would not pay for checking that the block is finite.
MIN_HIDDEN_FRACTION = 16
# How many keys ahead the search prefetches the mask, whose rows are too far apart for the hardware prefetcher.
PREFETCHED_KEYS = 8


class KeyRows(NamedTuple):
    """A block of K or of V, with a contiguous row of `length` floats for each key."""

    start: Pointer
    stride: Integer
    length: Integer

    def row(self, key: Integer) -> Pointer:
        return self.start + key * self.stride


def load_bias(tiles: QueryTiles, tile: QueryTile, key: Value, at: int) -> Value:
    """Load what the mask adds to one key's scores for a tile's vector of queries at `at`."""
    kernel = tiles.kernel
    assert kernel.mask is not None
    mask_row = tiles.frame.at(kernel.mask, tile.origin | {kernel.key: key})
    if stride_along(kernel.mask.offset, kernel.query) == 0:
        return mask_row[0]
    has_full_tiles = kernel.query.extent % tiles.width == 0
    return mask_row.load(at, None if has_full_tiles else tiles.b.first_lanes(tile.queries - at))


class KeySkipper:
    """Narrows the block of `keys` keys at `first_key` for each tile of queries. `operands` are the block's K and V.

    Making one emits the search for each tile's first visible key.
    """

    def __init__(self, tiles: QueryTiles, first_key: Value, keys: Value, operands: Sequence[KeyRows]) -> None:
        b = self.b = tiles.b
        self.tiles = tiles
        self.first_key = first_key
        self.keys = keys
        self.operands = operands
        self._firsts = tiles.frame.book("first_visible", tiles.task.tiles, DType.I64)
        self._is_checked = b.variable(b.constant(False, DType.BOOL))
        self._is_finite = b.variable(b.constant(False, DType.BOOL))
        self._find_firsts()

    def _find_firsts(self) -> None:
        """Search for all the tiles together, so that a large mask is read along its rows. `keys` stands for none."""
        b = self.b
        for tile in self.tiles.each():
            self._firsts[tile.index] = self.keys
        key = b.variable(0)
        with b.forever() as break_if:
            is_done = b.variable(b.constant(True, DType.BOOL))
            for tile in self.tiles.each():
                with b.when(self._firsts[tile.index] >= self.keys):
                    self._prefetch_mask(tile, key.value + PREFETCHED_KEYS)
                    is_visible = self._is_visible(tile, key.value)
                    is_done.value &= is_visible
                    with b.when(is_visible):
                        self._firsts[tile.index] = key.value
            key.value += 1
            break_if(is_done.value | (key.value >= self.keys))

    def _prefetch_mask(self, tile: QueryTile, key: Value) -> None:
        kernel = self.tiles.kernel
        assert kernel.mask is not None
        row = self.tiles.frame.at(kernel.mask, tile.origin | {kernel.key: self.first_key + key})
        for at in range(0, self.tiles.width, CACHE_LINE // DType.F32.size):
            row.prefetch(at)

    def visible(self, tile: QueryTile, keys: Value) -> tuple[Value, Value]:
        """Compute the range of the block's first `keys` keys that `tile` must attend to, which may be empty.

        All are kept if the block is not finite, since that makes the result NaN whatever the mask says.
        """
        b = self.b
        first = b.variable(self._firsts[tile.index])
        end = b.variable(keys)
        with b.if_else(first.value < keys) as (some, none):
            with some, b.forever() as break_if:
                break_if(self._is_visible(tile, end.value - 1))
                end.value -= 1
            with none:
                first.value = 0
                end.value = b.convert(b.equal(self.first_key, 0), DType.I64)  # The first block must initialize O.

        is_worthwhile = (keys - (end.value - first.value)) * MIN_HIDDEN_FRACTION >= keys
        with b.when(is_worthwhile & ~self._is_checked.value):
            self._is_checked.value = True
            self._is_finite.value = are_finite(b, self.operands, 0, self.keys)
        skips = is_worthwhile & self._is_finite.value
        return b.where(skips, first.value, 0), b.where(skips, end.value, keys)

    def _is_visible(self, tile: QueryTile, key: Value) -> Value:
        """Tell whether the mask lets any of a tile's queries see the block's key of that number."""
        b = self.b
        seen = b.constant(0, DType.BOOL, b.lanes)
        for at in self.tiles.vector_offsets:
            bias = load_bias(self.tiles, tile, self.first_key + key, at)
            seen |= b.first_lanes(tile.queries - at) & ~b.equal(bias, -math.inf)
        return b.any(seen)


def are_finite(b: Builder, operands: Sequence[KeyRows], first: Integer, count: Integer) -> Value:
    """Tell whether `count` keys from `first` on have only finite elements in `operands`."""
    differences = b.variable(b.constant(0, DType.I32, b.lanes))
    with b.loop(count) as key:
        for rows in operands:
            row = rows.row(first + key)
            for at, mask in b.vectors(rows.length):
                x = row.load(at, mask)
                # `x - x` is zero if `x` is finite, and otherwise NaN. An OR keeps that, with less latency than a sum.
                differences.value |= b.reinterpret(x - x, DType.I32)
    return ~b.any(~b.equal(b.reinterpret(differences.value, DType.F32), 0))
