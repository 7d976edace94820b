"""The loop nest of attention by Winograd's inner product, for CPUs whose adders are separate from their FMA units.

    transpose each tile of Q into scratch space
    for each block of visible keys:
        pack its K and V
        for each tile of queries:
            S = scale * K @ Q^T + mask, with each query first scaled to the size of the keys
            P = exp(S - the block's own row max)
            O = a weighted sum of O and V^T @ P

A paired sum's rounding error follows the norms of its operands. Where that would be too large, a query's products are
made plainly. No such test looks at another query.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Mask, Pointer, StackSlot, Value
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.cpu.kernels.attention.paired_blocks import (
    BLOCK_KEYS,
    VALUE_SIZE,
    KeyNorms,
    PairedBlock,
    ValueTerm,
)
from tensorglass.backends.cpu.kernels.attention.prefetching import PrefetchRows, next_block_rows
from tensorglass.backends.cpu.kernels.attention.queries import AttentionTask, QueryTile, QueryTiles
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.inner_product import (
    add_correction,
    add_half_period,
    add_plain_step,
    each_period,
    elements_of,
    scales_between,
    sum_up,
    zeros,
)
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp, softmax_shift
from tensorglass.ir.pairing import PERIOD, TILE
from tensorglass.ir.sizes import stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import AttentionKernel

F32 = DType.F32
# With fewer queries or keys, packing costs more than pairing saves.
MIN_QUERIES = 64
MIN_KEYS = 64
# Causal attention pairs only the blocks that precede a tile of queries.
MIN_CAUSAL_KEYS = 384
# A query's scores are paired if its norm and the keys' bound them by this. Their errors are then about 1e-6 at most.
MAX_SCORE_BOUND = 48
# A query's weighted sums of a panel of V are kept if they are at most this many times smaller than one typical key's.
MAX_CANCELLATION = 16


def suits_pairing(kernel: AttentionKernel, target: CpuTarget) -> bool:
    """Tell whether `PairedAttention` can compute `kernel`, and is faster. A mask must be the same for all queries."""
    if not target.has_spare_adders:
        return False
    if kernel.mask is not None and (kernel.causal or stride_along(kernel.mask.offset, kernel.query) != 0):
        return False
    for access, feature in (kernel.k, kernel.feature), (kernel.v, kernel.value_feature):
        fills_panels = isinstance(feature.extent, int) and feature.extent % TILE == 0
        if not fills_panels or stride_along(access.offset, feature) != 1:
            return False
    queries = typical(kernel.query.extent)
    keys = typical(kernel.key.extent)
    if kernel.causal:
        return min(queries, keys) >= MIN_CAUSAL_KEYS
    return queries >= MIN_QUERIES and keys >= MIN_KEYS


class _Keys(NamedTuple):
    """What a tile of queries sees of the packed block."""

    start: Value  # The position of the block's first key.
    length: Value
    # Whether all the queries see the whole block. If not, pairing would let hidden keys change their rounding errors.
    is_whole: Value


class _Weights(NamedTuple):
    """What the online softmax makes of a block of scores, beside P."""

    correction: Value  # Of P.
    earlier: Value  # The factor of O, which has the earlier blocks.
    block: Value  # The factor of this block's V^T @ P.


class PairedAttention:
    """The emitter of one task's loop nest. Making one books the scratch space."""

    def __init__(self, frame: KernelFrame, kernel: AttentionKernel, task: AttentionTask) -> None:
        self.b = frame.b
        self.kernel = kernel
        self.task = task
        self.tiles = QueryTiles(frame, kernel, task, TILE)
        self.block = PairedBlock(self.tiles)
        self.scores = frame.book("scores", self.block.capacity * TILE)
        self.scaled_q = frame.book("scaled", kernel.feature.extent * TILE)
        self.query_squares = frame.book("squares", task.tiles * TILE)
        self.query_corrections = frame.book("query_corrections", task.tiles * TILE)

    def emit(self) -> None:
        """Emit one task's loop nest."""
        b = self.b
        for tile in self.tiles.each():
            self._initialize(tile)
        end_key = b.minimum(self.task.keys, self.task.end_query) if self.kernel.causal else self.task.keys
        next_key = b.variable(0)
        with b.forever() as break_if:
            first_key = next_key.value
            break_if(first_key >= end_key)
            packed = self.block.gather(next_key, self.task.keys)
            with b.when(b.equal(packed, 0) & b.equal(first_key, 0), likely=False):
                for tile in self.tiles.each():
                    self._attend_to_nothing(tile)
            break_if(packed <= 0)
            norms = self.block.pack_keys(packed)
            self.block.pack_values(packed)
            prefetches = next_block_rows(self.tiles, first_key, BLOCK_KEYS, is_last_block=next_key.value >= end_key)
            for tile in self.tiles.each():
                keys = self._keys_for(tile, first_key, packed)
                with b.when(keys.length > 0):
                    block_max = self._score(tile, keys, norms, prefetches)
                    weights = self._online_softmax(tile, keys.length, block_max)
                    self._add_values(tile, keys, weights)
        for tile in self.tiles.each():
            self.tiles.normalize_and_store(tile)

    def _keys_for(self, tile: QueryTile, first_key: Value, packed: Value) -> _Keys:
        b = self.b
        if not self.kernel.causal:
            return _Keys(first_key, packed, is_whole=b.constant(True, DType.BOOL))
        length = b.minimum(packed, tile.first_query + tile.queries - first_key)
        return _Keys(first_key, length, is_whole=first_key + packed <= tile.first_query)

    def _initialize(self, tile: QueryTile) -> None:
        """Transpose a tile of Q, sum it up, and clear its output."""
        self.tiles.initialize(tile)
        squares, correction = sum_up(self.b, tile.q, self.tiles.features)
        self.query_squares.store(tile.index * TILE, squares)
        self.query_corrections.store(tile.index * TILE, correction)
        with self.b.loop(self.tiles.value_features) as feature:
            tile.output.store(feature * TILE, 0)

    def _attend_to_nothing(self, tile: QueryTile) -> None:
        """Finish a tile whose keys are all hidden. A query that is not finite still has NaN scores, and so that sum."""
        with self.b.loop(self.tiles.features) as feature:
            x = tile.q.load(feature * TILE)
            tile.row_sum.store(0, tile.row_sum.load(0) + (x - x))

    def _score(self, tile: QueryTile, keys: _Keys, norms: KeyNorms, prefetches: list[PrefetchRows]) -> Value:
        """Compute a tile's scores for the block, and return their row max."""
        b = self.b
        features = self.tiles.features
        squares = self.query_squares.load(tile.index * TILE)
        scales = scales_between(b, squares, norms.mean)
        factors = self.kernel.scale / scales
        bounds = b.intrinsic("fabs", factors) * (squares * scales * scales + norms.largest) / 2
        is_paired = (bounds <= MAX_SCORE_BOUND) & keys.is_whole

        paired_max = b.variable(b.constant(-math.inf, F32, TILE))
        with b.when(b.any(is_paired), likely=True):
            with b.loop(features) as feature:
                self.scaled_q.store(feature * TILE, tile.q.load(feature * TILE) * scales)
            correction = self.query_corrections.load(tile.index * TILE) * scales * scales
            for first, panel in self._each_key_panel(tile, keys.length, prefetches):
                dots = self._multiply_by_pairs(
                    panel, self.scaled_q, features, self.block.key_corrections + first, correction
                )
                self._store_scores(first, self._scale_and_mask(first, dots, factors), paired_max, None)

        plain_max = b.variable(b.constant(-math.inf, F32, TILE))
        with b.when(b.any(~is_paired), likely=False):
            for first, panel in self._each_key_panel(tile, keys.length, prefetches):
                scores = self._scale_and_mask(first, self._multiply_plainly(panel, tile.q, features), self.kernel.scale)
                if self.kernel.causal:
                    queries = b.lane_indices(DType.I32) + b.convert(tile.first_query - keys.start - first, DType.I32)
                    scores = [b.where(queries < key, -math.inf, score) for key, score in enumerate(scores)]
                self._store_scores(first, scores, plain_max, ~is_paired)
        return b.where(is_paired, paired_max.value, plain_max.value)

    def _each_key_panel(
        self, tile: QueryTile, keys: Value, prefetches: list[PrefetchRows]
    ) -> Iterator[tuple[Value, Pointer]]:
        """Loop over the panels of K, and prefetch one row for each key. The task's tiles take turns at those rows."""
        b = self.b
        tiles = (self.task.end_query - self.task.first_query + (TILE - 1)) // TILE
        start = tile.index * TILE // tiles
        end = (tile.index + 1) * TILE // tiles
        for first, panel in self.block.each_key_panel(keys):
            with b.loop(first + end, start=first + start) as n:
                for rows in prefetches:
                    row = rows.start + b.minimum(n, rows.last_row) * rows.stride
                    for offset in rows.lines:
                        row.prefetch(offset)
            yield first, panel

    def _scale_and_mask(self, first: Value, dots: list[Value], factors: Value | float) -> list[Value]:
        """Turn the dot products of the block's keys from `first` on into scores."""
        biases = self.block.biases + first
        return [self.b.fma(dot, factors, biases[key]) for key, dot in enumerate(dots)]

    def _store_scores(self, first: Value, scores: list[Value], row_max: StackSlot, lanes: Mask) -> None:
        """Store `lanes` of the scores of the block's keys from `first` on, and update `row_max`."""
        b = self.b
        for key, score in enumerate(scores):
            (self.scores + first * TILE).store(key * TILE, score, lanes)
            row_max.value = b.maximum(score, row_max.value)  # A NaN is skipped here, and spreads through the sums.

    def _online_softmax(self, tile: QueryTile, keys: Value, block_max: Value) -> _Weights:
        """Turn a block's scores into `exp(score - block_max)`, and bring the row max and the row sum up to date.

        Each query's largest weight is then 1 in every block, which is the size that V was scaled to suit.
        """
        b = self.b
        shift = softmax_shift(b, block_max)
        total = zeros(b)
        correction = zeros(b)
        for first, length in each_period(b, keys):
            scores = self.scores + first * TILE
            weights = [softmax_exp(b, scores.load(key * TILE) - shift) for key in range(length)]
            for key, weight in enumerate(weights):
                scores.store(key * TILE, weight)
            total.value += sum(weights[1:], weights[0])
            add_correction(b, correction, weights)

        old_max = tile.row_max.load(0)
        new_max = b.maximum(block_max, old_max)
        earlier, block = (softmax_exp(b, x - softmax_shift(b, new_max)) for x in (old_max, block_max))
        tile.row_max.store(0, new_max)
        tile.row_sum.store(0, b.fma(tile.row_sum.load(0), earlier, total.value * block))
        return _Weights(correction.value, earlier, block)

    def _add_values(self, tile: QueryTile, keys: _Keys, weights: _Weights) -> None:
        """Multiply P by each panel of V, and add the results to O."""
        b = self.b
        for first, panel, terms in self.block.each_value_panel():
            output = tile.output + first * TILE
            is_pending = b.variable(b.constant(1, DType.BOOL, TILE))
            with b.when(keys.is_whole & ~b.any(terms.load(ValueTerm.MAY_PAIR * TILE) < 1), likely=True):
                corrections = terms + ValueTerm.CORRECTION * TILE
                sums = self._multiply_by_pairs(panel, self.scores, keys.length, corrections, weights.correction)
                squares = sums[0] * sums[0]
                for x in sums[1:]:
                    squares = b.fma(x, x, squares)
                is_large = squares >= TILE * (VALUE_SIZE / MAX_CANCELLATION) ** 2
                self._update_output(output, sums, terms, weights, is_large)
                is_pending.value = ~is_large
            with b.when(b.any(is_pending.value), likely=False):
                sums = self._multiply_plainly(panel, self.scores, keys.length)
                self._update_output(output, sums, terms, weights, is_pending.value)

    def _update_output(
        self, output: Pointer, sums: list[Value], terms: Pointer, weights: _Weights, lanes: Value
    ) -> None:
        """Undo the scales of a panel of V, and add `lanes` of its weighted `sums` to the rescaled `output`."""
        for feature, x in enumerate(sums):
            unscaled = x * terms[ValueTerm.INVERSE_SCALE * TILE + feature]
            earlier = output.load(feature * TILE) * weights.earlier
            output.store(feature * TILE, self.b.fma(unscaled, weights.block, earlier), lanes)

    def _multiply_by_pairs(
        self, panel: Pointer, by_query: Pointer, steps: Integer, panel_corrections: Pointer, query_corrections: Value
    ) -> list[Value]:
        """Compute a vector of the queries' dot products with each lane of `panel`, by Winograd's inner product."""
        b = self.b
        start = -query_corrections
        accumulators = [b.variable(start - panel_corrections[row]) for row in range(TILE)]
        for step, length in each_period(b, steps):
            a = elements_of(panel + step * TILE)
            if length == PERIOD:
                for subtracts in False, True:
                    add_half_period(b, accumulators, a, by_query + step * TILE, subtracts)
            else:
                add_plain_step(b, accumulators, a, by_query + step * TILE)
        return [acc.value for acc in accumulators]

    def _multiply_plainly(self, panel: Pointer, by_query: Pointer, steps: Integer) -> list[Value]:
        """Compute what `_multiply_by_pairs` does, with one FMA for each step."""
        accumulators = [zeros(self.b) for _ in range(TILE)]
        with self.b.loop(steps) as step:
            add_plain_step(self.b, accumulators, elements_of(panel + step * TILE), by_query + step * TILE)
        return [acc.value for acc in accumulators]
