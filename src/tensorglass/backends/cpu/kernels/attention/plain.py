"""The loop nest of attention with the GEMM microkernel, which serves every ISA and mask.

transpose each tile of Q into scratch space
for each block of keys:
    copy the block of K and of V to dense scratch space, if several tiles will read it
    for each tile of queries:
        leave out the keys at either end that the mask hides from the whole tile, and go on if none is left
        S = K @ Q^T, with the GEMM microkernel
        scale and mask S, update the row max and the row sum, set P = exp(S - row max), and rescale O
        O += V^T @ P, with the same microkernel
divide each tile of O by its row sum, and transpose it into the output
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, StackSlot, Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.attention.hidden_keys import KeyRows, KeySkipper, load_bias
from tensorglass.backends.cpu.kernels.attention.prefetching import PrefetchRows, next_block_rows, next_head_rows
from tensorglass.backends.cpu.kernels.attention.queries import AttentionTask, QueryTile, QueryTiles
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.microkernels import GemmMicrokernel, row_table
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp, softmax_shift
from tensorglass.ir.sizes import Axis, minimum, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, AttentionKernel

F32 = DType.F32
# A block's scores, with a tile of Q and of O, should stay in a 32 KiB L1 cache. A multiple of every tile's rows.
# Other sizes, and padding the copies of keys and values, gain 1% at most.
BLOCK_KEYS = 144


class _KeyValueBlock(NamedTuple):
    """A block of K or of V. `address(key, feature)` locates an element, with keys counted from the block's first."""

    address: Callable[[Integer, Integer], Pointer]
    key_stride: Integer
    feature_stride: Integer


class PlainAttention:
    """The emitter of one task's loop nest, with one register tile. Making one books the scratch space."""

    def __init__(self, frame: KernelFrame, kernel: AttentionKernel, tile: Tile, task: AttentionTask) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.tile = tile
        self.task = task
        # The microkernel writes all its rows, even past the last that is wanted, so S and O have a tile to spare.
        self.scores = frame.book("scores", (minimum(kernel.key.extent, BLOCK_KEYS) + tile.rows) * tile.width)
        self.tiles = QueryTiles(frame, kernel, task, tile.width, spare_rows=tile.rows)
        self.vector_offsets = self.tiles.vector_offsets
        self.features = self.tiles.features
        self.value_features = self.tiles.value_features

    def emit(self) -> None:
        """Emit one task's loop nest."""
        b = self.b
        kernel = self.kernel
        keys = self.task.keys
        for tile in self.tiles.each():
            self.tiles.initialize(tile)
        if kernel.causal:
            keys = b.minimum(keys, self.task.end_query)
        with b.loop(keys, step=BLOCK_KEYS) as first_key:
            self._attend_to_block(first_key, keys)
        for tile in self.tiles.each():
            self.tiles.normalize_and_store(tile)

    def _attend_to_block(self, first_key: Value, end_key: Integer) -> None:
        """Add the block of keys from `first_key` on to the online softmax and the output of each tile of queries."""
        b = self.b
        kernel = self.kernel
        block_keys = b.minimum(BLOCK_KEYS, end_key - first_key)
        k = self._key_value_block("keys", kernel.k, kernel.feature, first_key, block_keys)
        v = self._key_value_block("values", kernel.v, kernel.value_feature, first_key, block_keys)
        prefetches = self._rows_to_prefetch(first_key, end_key)
        skipper = self._skipper(first_key, block_keys, k, v)
        for tile in self.tiles.each():
            keys = block_keys
            if kernel.causal:
                keys = b.minimum(block_keys, tile.first_query + tile.queries - first_key)
            first, end = (b.constant(0), keys) if skipper is None else skipper.visible(tile, keys)
            with b.when(first < end):
                self._attend_to_keys(tile, first_key, (first, end), k, v, prefetches)

    def _skipper(self, first_key: Value, keys: Value, k: _KeyValueBlock, v: _KeyValueBlock) -> KeySkipper | None:
        """Make a block's `KeySkipper`, if there is a mask and the rows of K and V are contiguous."""
        kernel = self.kernel
        operands = ((kernel.k, kernel.feature), (kernel.v, kernel.value_feature))
        if kernel.mask is None or any(stride_along(x.offset, feature) != 1 for x, feature in operands):
            return None
        k_rows = KeyRows(k.address(0, 0), k.key_stride, self.features)
        v_rows = KeyRows(v.address(0, 0), v.key_stride, self.value_features)
        return KeySkipper(self.tiles, first_key, keys, (k_rows, v_rows))

    def _attend_to_keys(
        self,
        tile: QueryTile,
        block_start: Value,
        visible: tuple[Value, Value],
        k: _KeyValueBlock,
        v: _KeyValueBlock,
        prefetches: list[PrefetchRows],
    ) -> None:
        """Add the range `visible` of the block of keys at `block_start` to one tile's online softmax and output."""
        first, end = visible
        keys = end - first
        self._matmul(
            a_row=lambda key: k.address(first + key, 0),
            a_stride=k.feature_stride,
            rows=keys,
            k=self.features,
            panel=tile.q,
            result=self.scores,
            accumulate=0,
        )
        self._online_softmax(tile, block_start + first, keys, block_start > 0, prefetches)
        self._matmul(
            a_row=lambda feature: v.address(first, feature),
            a_stride=v.key_stride,
            rows=self.value_features,
            k=keys,
            panel=self.scores,
            result=tile.output,
            accumulate=block_start,
        )

    def _key_value_block(
        self, name: str, access: Access, feature: Axis, first_key: Value, keys: Value
    ) -> _KeyValueBlock:
        """Locate a block of K or V, first copying it to the dense scratch space `name` if several tiles will read it.

        One head's rows lie far apart, and so evict each other from the caches. The copy pays only if it is reused.
        """
        b = self.b
        frame = self.frame
        key = self.kernel.key

        def address(n: Integer, at: Integer) -> Pointer:
            return frame.at(access, self.tiles.origin | {key: first_key + n, feature: at})

        in_place = _KeyValueBlock(address, frame.stride(access, key), frame.stride(access, feature))
        if self.task.tiles == 1 or stride_along(access.offset, feature) != 1:
            return in_place
        copy = frame.book(name, minimum(key.extent, BLOCK_KEYS) * feature.extent)
        features = frame.size(feature.extent)
        with b.loop(keys) as n:
            source = address(n, 0)
            for at, mask in b.vectors(features):
                copy.store(n * features + at, source.load(at, mask), mask)
        return _KeyValueBlock(lambda n, at: copy + (n * features + at), key_stride=features, feature_stride=1)

    def _rows_to_prefetch(self, first_key: Value, end_key: Integer) -> list[PrefetchRows]:
        if self.task.query_blocks is None:
            return next_head_rows(self.tiles, first_key, BLOCK_KEYS)
        return next_block_rows(self.tiles, first_key, BLOCK_KEYS, is_last_block=first_key + BLOCK_KEYS >= end_key)

    def _prefetch_offsets(self, tile: QueryTile, lines: range) -> list[Value]:
        """Divide a row's cache lines among the task's tiles, and return the element offsets of those of `tile`."""
        lines_per_tile = math.ceil(len(lines) / max(typical(self.task.tiles), 1))
        return [(tile.index * lines_per_tile + n) % len(lines) * lines.step for n in range(lines_per_tile)]

    def _matmul(
        self,
        a_row: Callable[[Value], Pointer],
        a_stride: Integer,
        rows: Integer,
        k: Integer,
        panel: Pointer,
        result: Pointer,
        accumulate: Integer,
    ) -> None:
        """Compute `result[:rows] = A @ panel` with the microkernel, or `+=` if `accumulate` is positive.

        Row `r` of A starts at `a_row(r)`, and has `k` elements that are `a_stride` apart.
        """
        b = self.b
        tile = self.tile
        strided = not isinstance(a_stride, int) or a_stride != 1
        known_step = a_stride if isinstance(a_stride, int) and strided else 0
        # Up to two shorter tiles end the loop, so that 32 rows in sixes are not computed as 36.
        short = math.ceil(2 * tile.rows / 3)
        row = b.variable(0)
        with b.when(row.value < rows), b.forever() as break_if:
            remaining = rows - row.value
            c = result + row.value * tile.width
            a_rows = row_table(b, tile.rows, row.value, rows, a_row)
            fits_one_short = remaining <= short
            fits_two_short = (remaining > tile.rows) & (remaining <= 2 * short)
            with b.if_else(fits_one_short | fits_two_short) as branches:
                for branch, height in zip(branches, (short, tile.rows), strict=True):
                    with branch:
                        microkernel = GemmMicrokernel(replace(tile, rows=height), strided, known_step=known_step)
                        b.call(microkernel, a_rows, a_stride, panel, k, c, accumulate, 0, 0)
                        row.value += height
            break_if(row.value >= rows)

    def _online_softmax(
        self, tile: QueryTile, first_key: Value, keys: Value, has_output: Value, prefetches: list[PrefetchRows]
    ) -> None:
        """Turn a block's scores into `exp(score - row max)`, and bring the row max, the row sum and O up to date."""
        b = self.b
        width = self.tile.width
        offsets = self.vector_offsets
        old_maxes = [tile.row_max.load(at) for at in offsets]
        new_maxes = [b.variable(old_max) for old_max in old_maxes]
        with b.loop(keys) as key:
            for at, new_max in zip(offsets, new_maxes, strict=True):
                score = self._scale_and_mask(tile, self.scores.load(key * width + at), first_key + key, at)
                self.scores.store(key * width + at, score)
                new_max.value = b.maximum(score, new_max.value)  # A NaN is skipped here, and spreads through the sums.

        shifts = [softmax_shift(b, new_max.value) for new_max in new_maxes]
        corrections = [softmax_exp(b, old_max - shift) for old_max, shift in zip(old_maxes, shifts, strict=True)]
        block_sums = self._exponentiate(tile, keys, shifts, prefetches)
        for at, new_max, correction, block_sum in zip(offsets, new_maxes, corrections, block_sums, strict=True):
            tile.row_max.store(at, new_max.value)
            tile.row_sum.store(at, b.fma(tile.row_sum.load(at), correction, block_sum.value))
        with b.when(has_output), b.loop(self.value_features) as feature:
            for at, correction in zip(offsets, corrections, strict=True):
                tile.output.store(feature * width + at, tile.output.load(feature * width + at) * correction)

    def _exponentiate(
        self, tile: QueryTile, keys: Value, shifts: list[Value], prefetches: list[PrefetchRows]
    ) -> list[StackSlot]:
        """Replace each of a block's scores by `exp(score - shift)`, and return their sums for each vector of queries.

        This loop is all arithmetic and leaves the memory idle, so it also issues the prefetches.
        """
        b = self.b
        width = self.tile.width
        sums = [b.variable(b.constant(0, F32, b.lanes)) for _ in self.vector_offsets]
        prefetch_offsets = [self._prefetch_offsets(tile, rows.lines) for rows in prefetches]
        with b.loop(keys) as key:
            for rows, offsets in zip(prefetches, prefetch_offsets, strict=True):
                for offset in offsets:
                    (rows.start + offset).prefetch(b.minimum(key, rows.last_row) * rows.stride)
            for at, shift, total in zip(self.vector_offsets, shifts, sums, strict=True):
                weight = softmax_exp(b, self.scores.load(key * width + at) - shift)
                self.scores.store(key * width + at, weight)
                total.value += weight
        return sums

    def _scale_and_mask(self, tile: QueryTile, dots: Value, key: Value, at: int) -> Value:
        """Scale and mask one key's dot products with the vector of queries at `at`."""
        b = self.b
        kernel = self.kernel
        if kernel.mask is None:
            score = dots * kernel.scale
        else:
            score = b.fma(dots, kernel.scale, load_bias(self.tiles, tile, key, at))
        if kernel.causal:
            is_before_key = b.first_lanes(b.maximum(key - tile.first_query - at, 0))
            score = b.where(is_before_key, -math.inf, score)
        return score
