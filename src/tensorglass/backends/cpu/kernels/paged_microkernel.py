"""Paged attention's microkernel: one step of the online softmax, for a register tile of rows and a block of keys.

    S = Q @ K^T, over several pages at once
    for each row: modify and mask S, update the row max and the row sum, and set P = exp(S - row max)
    O = O * correction + P @ V, one strip of features at a time

S has one key in each lane, so even a single query fills the vectors. Each element of S and of O is one chain of
multiply-adds in a fixed order, so a row's result has the same bits in a tile of any height.
"""

import hashlib
import math
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Mask, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.halves import widen
from tensorglass.backends.cpu.isa import CACHE_LINE, Isa
from tensorglass.backends.cpu.kernels.vector_math import exp, softmax_exp, tanh
from tensorglass.ir.paging import PAGE, SCALE_STEPS
from tensorglass.ir.types import DType

F32 = DType.F32
# Every tile of a task reads a block's keys and values. With 64 features of float16 they take half of a 32 KiB L1 cache.
BLOCK_KEYS = 64
BLOCK_PAGES = BLOCK_KEYS // PAGE
# The microkernel's list of pages has the block's own, and then the next block's, which it prefetches.
LISTED_PAGES = 2 * BLOCK_PAGES
_FLOATS_PER_LINE = CACHE_LINE // F32.size


def tallest_tile(isa: Isa) -> tuple[int, int]:
    """Choose the rows and vectors of the largest register tile. Its width must divide a block of keys."""
    accumulators = math.prod(isa.tiles[0])
    vectors = 4 if accumulators >= 24 else 2
    return accumulators // vectors, vectors


class RowLayout:
    """The offsets of one row's state in scratch space, in floats. Each part starts a cache line."""

    def __init__(self, features: int, value_features: int) -> None:
        self.size = 0
        self.query = self._add(features)  # Already scaled.
        self.scores = self._add(BLOCK_KEYS)
        self.output = self._add(value_features)
        # These are vectors. The row sum's lanes are partial sums, and the others' lanes are all equal.
        self.row_max = self._add(_FLOATS_PER_LINE)
        self.row_sum = self._add(_FLOATS_PER_LINE)
        self.correction = self._add(_FLOATS_PER_LINE)
        self.slope = self._add(4)  # A scalar, for ALiBi.
        self.biases = self.slope + 2  # The address of its head's biases by distance, in the same cache line.

    def _add(self, count: int) -> int:
        start = self.size
        self.size += math.ceil(count / _FLOATS_PER_LINE) * _FLOATS_PER_LINE
        return start


@dataclass(frozen=True)
class PagedMicrokernel(Helper):
    """The function `(states, bounds, origin, key_pages, value_pages)`, for `rows` rows and the keys from `origin` on.

    `states` has a `RowLayout` for each row. `bounds` has two positions for each: the first key that it sees, and the
    end of those keys. Neither may fall from one row to the next. The last two are lists of `LISTED_PAGES` addresses.
    """

    rows: int
    features: int
    value_features: int
    dtype: DType
    feature_stride: int  # Within a page of keys.
    slot_stride: int  # Within a page of values.
    softcap: float | None
    has_slopes: bool
    bias_entries: int  # How many biases by distance a head has, if any.

    @property
    def symbol(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return f"tile_attention_{self.rows}_{digest[:16]}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 5) as b:
            _MicrokernelEmitter(b, self).emit()


class _MicrokernelEmitter:
    """The emitter of a `PagedMicrokernel`. Its keys are numbered from the start of the block."""

    def __init__(self, b: Builder, tile: PagedMicrokernel) -> None:
        states, bounds, self.origin, key_pages, value_pages = b.parameters
        self.b = b
        self.tile = tile
        self.layout = RowLayout(tile.features, tile.value_features)
        self.states = b.pointer(states, F32)
        self.bounds = b.pointer(bounds)
        self.key_pages = b.pointer(key_pages)
        self.value_pages = b.pointer(value_pages)

        # A short tile is wider, so that it has accumulators enough to hide the latency of a multiply-add.
        max_rows, self.vectors = tallest_tile(b.target.isa)
        registers = (max_rows + 1) * self.vectors
        while 2 * self.vectors * (tile.rows + 1) <= registers and 2 * self.vectors * b.lanes <= BLOCK_KEYS:
            self.vectors *= 2

    def emit(self) -> None:
        b = self.b
        first_key = b.maximum(self._visible_keys(0)[0], 0)
        end_key = b.minimum(self._visible_keys(self.tile.rows - 1)[1], BLOCK_KEYS)
        with b.when(first_key < end_key):
            self._compute_scores(first_key, end_key)
            key_scales = self._load_scales(self.tile.features)
            value_scales = self._load_scales(self.tile.features + 1)
            with b.loop(self.tile.rows) as row:
                self._online_softmax(row, key_scales, value_scales)

            strip_features = self.vectors * b.lanes
            tail = self.tile.value_features % strip_features
            whole = self.tile.value_features - tail
            if whole:
                with b.loop(whole, step=strip_features) as strip:
                    self._accumulate_values(first_key, end_key, strip, strip_features)
            if tail:
                self._accumulate_values(first_key, end_key, whole, tail)

    def _visible_keys(self, row: Integer) -> tuple[Value, Value]:
        """Load the range of keys that a row sees, which may reach beyond the block on either side."""
        return self.bounds[2 * row] - self.origin, self.bounds[2 * row + 1] - self.origin

    def _page(self, pages: Pointer, key: Integer) -> Pointer:
        """Load from a list of `pages` the address of the one that holds `key`."""
        return self.b.pointer(pages[key // PAGE], self.tile.dtype)

    def _load_float32(self, page: Pointer, offset: Integer, mask: Mask = None) -> Value:
        stored = page.load(offset, mask)
        return widen(self.b, stored) if stored.dtype.is_half else self.b.convert(stored, F32)

    def _row_offsets(self, part: int) -> range:
        """List the offset of one `part` of each row's state."""
        return range(part, self.tile.rows * self.layout.size, self.layout.size)

    def _multiply_add(self, accumulators: list[list[StackSlot]], part: int, index: Value, vectors: list[Value]) -> None:
        """Add to each row's accumulators the `vectors`, times the element at `index` in a `part` of the row's state."""
        b = self.b
        column = self.states + index
        for offset, row_accumulators in zip(self._row_offsets(part), accumulators, strict=True):
            factor = b.broadcast(column[offset])
            for acc, vector in zip(row_accumulators, vectors, strict=True):
                acc.value = b.fma(factor, vector, acc.value)

    def _store_tile(self, accumulators: list[list[StackSlot]], part: int, start: Integer) -> None:
        """Store each row's accumulators from `start` on, in a `part` of the row's state."""
        column = self.states + start
        for offset, row_accumulators in zip(self._row_offsets(part), accumulators, strict=True):
            for n, acc in enumerate(row_accumulators):
                column.store(offset + n * self.b.lanes, acc.value)

    def _compute_scores(self, first_key: Value, end_key: Value) -> None:
        """Store each row's dot products with the keys in a range, and with some keys around it."""
        b = self.b
        width = self.vectors * b.lanes
        if width < BLOCK_KEYS:
            self._compute_score_tiles(first_key, end_key, width)
            return
        # In a short prompt most blocks lie on the diagonal, where a whole block would be largely masked.
        with b.if_else(end_key > width // 2) as (wide, narrow):
            with wide:
                self._compute_score_tiles(first_key, end_key, width)
            with narrow:
                self._compute_score_tiles(first_key, end_key, width // 2)

    def _compute_score_tiles(self, first_key: Value, end_key: Value, width: int) -> None:
        """Compute the scores of a range of keys in tiles of `width` keys, and prefetch the same of the next block."""
        b = self.b
        tile = self.tile
        zero = b.constant(0, F32, b.lanes)
        with b.loop(end_key, start=first_key & -width, step=width) as key:
            page_keys = [key + at for at in range(0, width, PAGE)]
            pages = [self._page(self.key_pages, at) + at % PAGE for at in page_keys]
            next_pages = [self._page(self.key_pages, at + BLOCK_KEYS) for at in page_keys]
            accumulators = [[b.variable(zero) for _ in range(width // b.lanes)] for _ in range(tile.rows)]
            with b.loop(tile.features) as feature:
                start = feature * tile.feature_stride
                for page in next_pages:
                    page.prefetch(start)
                slots = range(0, min(width, PAGE), b.lanes)
                keys = [self._load_float32(page + start, slot) for page in pages for slot in slots]
                self._multiply_add(accumulators, self.layout.query, feature, keys)
            self._store_tile(accumulators, self.layout.scores, key)

    def _load_scales(self, feature: int) -> list[Value] | None:
        """Decode the block's scales from one `feature` of its keys, or return None if the cache is not quantized."""
        b = self.b
        if self.tile.dtype is not DType.I8:
            return None
        scales = []
        for key in range(0, BLOCK_KEYS, b.lanes):
            offset = feature * self.tile.feature_stride + key % PAGE
            self._page(self.key_pages, key + BLOCK_KEYS).prefetch(offset)
            exponents = self._load_float32(self._page(self.key_pages, key), offset)
            scales.append(exp(b, exponents * (math.log(2) / SCALE_STEPS)))
        return scales

    def _modified_scores(self, row: Value, key_scales: list[Value] | None) -> list[Value]:
        """Load one row's scores, and apply the keys' scales, the soft cap, ALiBi, the biases and the mask.

        A masked score may have been anything, since a page's unused slots hold what an earlier request left there.
        """
        b = self.b
        softcap = self.tile.softcap
        keys = range(0, BLOCK_KEYS, b.lanes)
        state = self.states + row * self.layout.size
        scores = [state.load(self.layout.scores + key) for key in keys]
        if key_scales:
            scores = [score * scale for score, scale in zip(scores, key_scales, strict=True)]
        if softcap is not None:
            scores = [tanh(b, score * (1 / softcap)) * softcap for score in scores]
        first_key, end_key = self._visible_keys(row)
        if self.tile.has_slopes:
            lanes_from_token = b.convert(b.lane_indices(DType.I32), F32) - b.convert(end_key - 1, F32)
            slope = state[self.layout.slope]
            scores = [b.fma(lanes_from_token + key, slope, score) for key, score in zip(keys, scores, strict=True)]
        if self.tile.bias_entries:
            scores = [score + self._load_biases(state, key, end_key) for key, score in zip(keys, scores, strict=True)]

        masked = [b.variable(score) for score in scores]
        with b.when((first_key > 0) | (end_key < BLOCK_KEYS), likely=False):
            first = b.convert(first_key, DType.I32)
            end = b.convert(end_key, DType.I32)
            for key, score in zip(keys, masked, strict=True):
                lanes = b.integers(range(key, key + b.lanes), DType.I32)
                score.value = b.where((lanes >= first) & (lanes < end), score.value, -math.inf)
        return [score.value for score in masked]

    def _load_biases(self, state: Pointer, key: int, end_key: Value) -> Value:
        """Load a row's biases for one vector of keys. The table's margins let a whole vector be clamped at once."""
        b = self.b
        biases = b.pointer(b.pointer((state + self.layout.biases).address)[0], F32)
        end_entry = self.tile.bias_entries - PAGE
        return biases.load(b.minimum(b.maximum(end_entry + key - end_key, 0), end_entry))

    def _online_softmax(self, row: Value, key_scales: list[Value] | None, value_scales: list[Value] | None) -> None:
        """Turn one row's scores into the weights of its values, and update its row max, row sum and correction."""
        b = self.b
        layout = self.layout
        state = self.states + row * layout.size
        scores = self._modified_scores(row, key_scales)
        old_max = state.load(layout.row_max)
        lane_max = old_max
        for score in scores:
            lane_max = b.maximum(score, lane_max)
        new_max = b.broadcast(b.reduce_lanes(lane_max, b.maximum))
        state.store(layout.row_max, new_max)

        correction = softmax_exp(b, old_max - new_max)
        state.store(layout.correction, correction)
        row_sum = state.load(layout.row_sum) * correction
        for n, score in enumerate(scores):
            weight = softmax_exp(b, score - new_max)
            row_sum += weight
            state.store(layout.scores + n * b.lanes, weight * value_scales[n] if value_scales else weight)
        state.store(layout.row_sum, row_sum)

    def _accumulate_values(self, first_key: Value, end_key: Value, strip: Integer, features: int) -> None:
        """Compute `O = O * correction + P @ V` over a range of keys, for `features` features from `strip` on."""
        b = self.b
        layout = self.layout
        offsets = range(0, features, b.lanes)
        masks = [None if at + b.lanes <= features else b.first_lanes(features - at) for at in offsets]
        accumulators = []
        for row in self._row_offsets(0):
            correction = self.states.load(row + layout.correction)
            output = self.states + strip + (row + layout.output)
            accumulators.append([b.variable(output.load(at) * correction) for at in offsets])

        with b.loop(end_key, start=first_key & -PAGE, step=PAGE) as page_key:
            page = self._page(self.value_pages, page_key) + strip
            next_page = self._page(self.value_pages, page_key + BLOCK_KEYS) + strip
            first_slot = b.maximum(first_key - page_key, 0)
            end_slot = b.minimum(end_key - page_key, PAGE)
            with b.loop(end_slot, start=first_slot) as slot:
                start = slot * self.tile.slot_stride
                for at in range(0, features, CACHE_LINE // self.tile.dtype.size):
                    (next_page + start).prefetch(at)
                values = [self._load_float32(page + start, at, mask) for at, mask in zip(offsets, masks, strict=True)]
                self._multiply_add(accumulators, layout.scores, page_key + slot, values)
        self._store_tile(accumulators, layout.output, strip)
