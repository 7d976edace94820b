"""Fused attention in the style of FlashAttention: an online softmax over blocks of keys, with no full score matrix.

A task takes a few tiles of queries of one head:

    transpose each tile of Q into scratch space
    for each block of keys:
        copy the block of K and of V to dense scratch space, if several tiles will read it
        for each tile of queries:
            leave out the keys at either end that the mask hides from the whole tile
            S = K @ Q^T, with the GEMM microkernel
            scale and mask S, update the row max and the row sum, set P = exp(S - row max), and rescale O
            O += V^T @ P, with the same microkernel
    divide each tile of O by its row sum, and transpose it into the output

S, P and O are held transposed, with one query in each lane. K and V then need no transpose, and the softmax needs no
horizontal reduction. "Row max" and "row sum" keep their usual meaning, of one value for each query.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, StackSlot, Value
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame, Positions
from tensorglass.backends.cpu.kernels.grain import MIN_TASKS, Split, split
from tensorglass.backends.cpu.kernels.hidden_keys import KeyRows, visible_keys
from tensorglass.backends.cpu.kernels.microkernels import GemmMicrokernel, Transpose, row_table
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp
from tensorglass.ir.sizes import Axis, Size, ceil_divide, minimum, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, AttentionKernel

F32 = DType.F32
# A block's scores, with a tile of Q and of O, should stay in a 32 KiB L1 cache. A multiple of every tile's rows.
# Other sizes, and padding the copies of keys and values, gain 1% at most.
BLOCK_KEYS = 144
# The most tiles of queries that share one copy of a block of keys and values. Their O stays in a 256 KiB L2 cache.
MAX_QUERY_TILES = 8
# Past this many, the hardware prefetcher sees a row as a stream and fetches the rest itself.
MAX_PREFETCHED_FEATURES = 128


@dataclass(frozen=True)
class AttentionTask:
    """The part of an attention that one task computes: a range of one head's queries, over its first `keys` keys."""

    origin: dict[Axis, Integer]  # The position along each axis that is constant in the task.
    first_query: Value
    end_query: Value
    keys: Integer
    tiles: Size  # The most tiles of queries in any task.
    # How each head's queries are cut into tasks, if the next task's operands are to be prefetched.
    query_blocks: Split | None = None


def emit_attention(frame: KernelFrame, kernel: AttentionKernel) -> CpuWorkload:
    """Choose the tiling, and emit one task."""
    tile = frame.b.target.isa.tile_for(typical(kernel.query.extent))
    tiles_per_head = ceil_divide(kernel.query.extent, tile.width)
    heads = kernel.batch.extent * kernel.head.extent
    all_tiles = heads * tiles_per_head
    # A kernel whose tasks have one tile on any machine needs no code to copy keys and values.
    max_tiles = max(1, min(MAX_QUERY_TILES, typical(tiles_per_head), typical(all_tiles) // MIN_TASKS))
    query_blocks = split(kernel.query.extent, largest=max_tiles * tile.width, multiple=tile.width, other_tasks=heads)
    grid = (kernel.batch.extent, kernel.head.extent, query_blocks.parts)

    batch, head, query_block = frame.unravel_task(*grid)
    first_query, end_query = query_blocks.range(frame, query_block)
    task = AttentionTask(
        origin={kernel.batch: batch, kernel.head: head},
        first_query=first_query,
        end_query=end_query,
        keys=frame.size(kernel.key.extent),
        tiles=query_blocks.largest // tile.width,
        query_blocks=query_blocks,
    )
    AttentionEmitter(frame, kernel, tile, task).emit()

    work_per_score = kernel.feature.extent + kernel.value_feature.extent
    return CpuWorkload(product(grid), work=all_tiles * tile.width * kernel.key.extent * work_per_score)


@dataclass(frozen=True)
class _QueryTile:
    """One register tile's width of queries, and its scratch space, in which each lane belongs to one query."""

    index: Value  # Among the task's tiles.
    first_query: Value
    queries: Value
    origin: dict[Axis, Integer]  # The position of its first query's first feature.
    q: Pointer
    output: Pointer  # Not yet divided by the row sum.
    row_max: Pointer
    row_sum: Pointer


class _KeyValueBlock(NamedTuple):
    """A block of K or of V. `address(key, feature)` locates an element, with keys counted from the block's first."""

    address: Callable[[Integer, Integer], Pointer]
    key_stride: Integer
    feature_stride: Integer


class PrefetchRows(NamedTuple):
    """Rows of an operand to prefetch in software, since they lie too far apart for the hardware prefetcher."""

    start: Pointer
    stride: Integer
    last_row: Integer
    features: int


class AttentionEmitter:
    """The emitter of one task's loop nest, with one register tile. Making one books the scratch space."""

    def __init__(self, frame: KernelFrame, kernel: AttentionKernel, tile: Tile, task: AttentionTask) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.tile = tile
        width = tile.width
        self.vector_offsets = range(0, width, self.b.lanes)

        self.task = task
        self.tiles_per_task = task.tiles
        self.block_queries = task.tiles * width
        self.first_query = task.first_query
        self.end_query = task.end_query
        self.origin = task.origin | {kernel.feature: 0, kernel.value_feature: 0}
        self.features = frame.size(kernel.feature.extent)
        self.value_features = frame.size(kernel.value_feature.extent)

        # The microkernel writes all its rows, even past the last that is wanted, so S and O have a tile to spare.
        score_rows = minimum(kernel.key.extent, BLOCK_KEYS) + self.tile.rows
        self.output_rows = kernel.value_feature.extent + self.tile.rows
        self.scores = frame.book("scores", score_rows * width)
        self.q = frame.book("queries", self.block_queries * kernel.feature.extent)
        self.output = frame.book("sums", self.block_queries * self.output_rows)
        self.row_max = frame.book("peaks", self.block_queries)
        self.row_sum = frame.book("totals", self.block_queries)

    def emit(self) -> None:
        """Emit one task's loop nest."""
        b = self.b
        kernel = self.kernel
        keys = self.task.keys
        for tile in self._each_query_tile():
            self._initialize(tile)
        if kernel.causal:
            keys = b.minimum(keys, self.end_query)
        with b.loop(keys, step=BLOCK_KEYS) as first_key:
            self._attend_to_block(first_key, keys)
        for tile in self._each_query_tile():
            self._normalize_and_store(tile)

    def _each_query_tile(self) -> Iterator[_QueryTile]:
        """Emit the caller's `for` body as a loop over the task's tiles of queries, and yield the current tile."""
        b = self.b
        frame = self.frame
        width = self.tile.width
        stop = 1 if self.tiles_per_task == 1 else self.end_query - self.first_query
        with b.loop(stop, step=width) as at:

            def slice_of(scratch: Pointer, rows: Size) -> Pointer:
                return scratch + at * frame.size(rows)

            index = at // width
            first_query = self.first_query + at
            yield _QueryTile(
                index=index,
                first_query=first_query,
                queries=b.minimum(width, self.end_query - first_query),
                origin=self.origin | {self.kernel.query: first_query},
                q=slice_of(self.q, self.kernel.feature.extent),
                output=slice_of(self.output, self.output_rows),
                row_max=slice_of(self.row_max, 1),
                row_sum=slice_of(self.row_sum, 1),
            )

    def _initialize(self, tile: _QueryTile) -> None:
        """Transpose a tile of Q into scratch space, and reset its row max and row sum."""
        width = self.tile.width
        q = self.frame.at(self.kernel.q, tile.origin)
        q_stride = self.frame.stride(self.kernel.q, self.kernel.query)
        self.b.call(Transpose(), tile.q, width, q, q_stride, tile.queries, self.features, width)
        for at in self.vector_offsets:
            tile.row_max.store(at, -math.inf)
            tile.row_sum.store(at, 0)

    def _attend_to_block(self, first_key: Value, end_key: Integer) -> None:
        """Add the block of keys from `first_key` on to the online softmax and the output of each tile of queries."""
        b = self.b
        kernel = self.kernel
        block_keys = b.minimum(BLOCK_KEYS, end_key - first_key)
        k = self._key_value_block("keys", kernel.k, kernel.feature, first_key, block_keys)
        v = self._key_value_block("values", kernel.v, kernel.value_feature, first_key, block_keys)
        prefetches = self.rows_to_prefetch(first_key, is_last_block=first_key + BLOCK_KEYS >= end_key)
        for tile in self._each_query_tile():
            keys = block_keys
            if kernel.causal:
                keys = b.minimum(block_keys, tile.first_query + tile.queries - first_key)
            with b.when(keys > 0):
                visible = self._visible_keys(tile, first_key, keys, k, v)
                self._attend_to_keys(tile, first_key, visible, k, v, prefetches)

    def _visible_keys(
        self, tile: _QueryTile, first_key: Value, keys: Value, k: _KeyValueBlock, v: _KeyValueBlock
    ) -> tuple[Value, Value]:
        """Narrow a block's `keys` to the range that the mask doesn't hide from the whole tile of queries."""
        kernel = self.kernel
        operands = ((kernel.k, kernel.feature), (kernel.v, kernel.value_feature))
        if kernel.mask is None or any(stride_along(x.offset, feature) != 1 for x, feature in operands):
            return self.b.constant(0), keys
        k_rows = KeyRows(k.address(0, 0), k.key_stride, self.features)
        v_rows = KeyRows(v.address(0, 0), v.key_stride, self.value_features)
        return visible_keys(self.b, keys, lambda key: self._is_visible(tile, first_key + key), (k_rows, v_rows))

    def _is_visible(self, tile: _QueryTile, key: Value) -> Value:
        """Tell whether the mask lets any of a tile's queries see `key`."""
        b = self.b
        seen = b.constant(0, DType.BOOL, b.lanes)
        for at in self.vector_offsets:
            in_range = b.first_lanes(tile.queries - at)
            seen |= in_range & ~b.equal(self._bias(tile, key, at, in_range), -math.inf)
        return b.any(seen)

    def _bias(self, tile: _QueryTile, key: Value, at: int, in_range: Value) -> Value:
        """Load what the mask adds to one key's scores for the vector of queries at `at`."""
        kernel = self.kernel
        assert kernel.mask is not None
        mask_row = self.frame.at(kernel.mask, tile.origin | {kernel.key: key})
        if stride_along(kernel.mask.offset, kernel.query) == 0:
            return mask_row[0]
        return mask_row.load(at, None if kernel.query.extent % self.tile.width == 0 else in_range)

    def _attend_to_keys(
        self,
        tile: _QueryTile,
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
            return frame.at(access, self.origin | {key: first_key + n, feature: at})

        in_place = _KeyValueBlock(address, frame.stride(access, key), frame.stride(access, feature))
        if self.tiles_per_task == 1 or stride_along(access.offset, feature) != 1:
            return in_place
        copy = frame.book(name, minimum(key.extent, BLOCK_KEYS) * feature.extent)
        features = frame.size(feature.extent)
        with b.loop(keys) as n:
            source = address(n, 0)
            for at, mask in b.vectors(features):
                copy.store(n * features + at, source.load(at, mask), mask)
        return _KeyValueBlock(lambda n, at: copy + (n * features + at), key_stride=features, feature_stride=1)

    def rows_to_prefetch(self, first_key: Value, is_last_block: Value) -> list[PrefetchRows]:
        """List the rows to prefetch during the block of keys at `first_key`.

        They are the next block of K and V, which after the last block is the next task's first. A task of several tiles
        also prefetches the next task's queries and its own rows of the output.
        """
        b = self.b
        frame = self.frame
        kernel = self.kernel
        query_blocks = self.task.query_blocks
        if query_blocks is None:
            return []
        grid = (kernel.batch.extent, kernel.head.extent, query_blocks.parts)
        next_batch, next_head, next_query_block = frame.unravel(frame.task + 1, *grid)
        next_first_query, _ = query_blocks.range(frame, next_query_block)
        last_query = self.end_query - self.first_query - 1
        query = b.minimum(first_key, last_query)  # Each block of keys prefetches a different range of the queries.
        next_key = first_key + BLOCK_KEYS
        this_task = self.origin | {kernel.query: self.first_query + query, kernel.key: next_key}
        next_task: dict[Axis, Integer] = {**this_task, kernel.batch: next_batch, kernel.head: next_head, kernel.key: 0}
        next_task[kernel.query] = next_first_query + query
        next_block = {axis: b.where(is_last_block, next_task[axis], this_task[axis]) for axis in this_task}

        operands: list[tuple[Access, Positions, Axis, Axis, Integer]] = [
            (kernel.k, next_block, kernel.key, kernel.feature, BLOCK_KEYS),
            (kernel.v, next_block, kernel.key, kernel.value_feature, BLOCK_KEYS),
        ]
        if self.tiles_per_task != 1:
            operands.append((kernel.q, next_task, kernel.query, kernel.feature, last_query - query))
            operands.append((kernel.out, this_task, kernel.query, kernel.value_feature, last_query - query))
        prefetches = []
        for access, start, row_axis, feature, last_row in operands:
            if stride_along(access.offset, feature) == 1:
                rows = PrefetchRows(
                    start=frame.at(access, start),
                    stride=frame.stride(access, row_axis),
                    last_row=last_row,
                    features=typical(feature.extent),
                )
                prefetches.append(rows)
        return prefetches

    def _prefetch_offsets(self, tile: _QueryTile, features: int) -> list[Value]:
        """Divide a row's cache lines among the task's tiles, and return the element offsets of those of `tile`."""
        floats_per_line = CACHE_LINE // F32.size
        lines = math.ceil(min(features, MAX_PREFETCHED_FEATURES) / floats_per_line)
        lines_per_tile = math.ceil(lines / max(typical(self.tiles_per_task), 1))
        return [(tile.index * lines_per_tile + n) % lines * floats_per_line for n in range(lines_per_tile)]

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
        self, tile: _QueryTile, first_key: Value, keys: Value, has_output: Value, prefetches: list[PrefetchRows]
    ) -> None:
        """Turn a block's scores into `exp(score - row max)`, and bring the row max, the row sum and O up to date."""
        b = self.b
        width = self.tile.width
        offsets = self.vector_offsets
        old_maxes = [tile.row_max.load(at) for at in offsets]
        new_maxes = [b.variable(old_max) for old_max in old_maxes]
        masks = [b.first_lanes(tile.queries - at) for at in offsets]
        with b.loop(keys) as key:
            for at, new_max, mask in zip(offsets, new_maxes, masks, strict=True):
                score = self._scale_and_mask(tile, self.scores.load(key * width + at), first_key + key, at, mask)
                self.scores.store(key * width + at, score)
                new_max.value = b.maximum(score, new_max.value)  # A NaN is skipped here, and spreads through the sums.

        # Where every score so far is -inf, subtracting the max would give NaN.
        shifts = [b.where(b.equal(new_max.value, -math.inf), 0, new_max.value) for new_max in new_maxes]
        corrections = [softmax_exp(b, old_max - shift) for old_max, shift in zip(old_maxes, shifts, strict=True)]
        block_sums = self._exponentiate(tile, keys, shifts, prefetches)
        for at, new_max, correction, block_sum in zip(offsets, new_maxes, corrections, block_sums, strict=True):
            tile.row_max.store(at, new_max.value)
            tile.row_sum.store(at, b.fma(tile.row_sum.load(at), correction, block_sum.value))
        with b.when(has_output), b.loop(self.value_features) as feature:
            for at, correction in zip(offsets, corrections, strict=True):
                tile.output.store(feature * width + at, tile.output.load(feature * width + at) * correction)

    def _exponentiate(
        self, tile: _QueryTile, keys: Value, shifts: list[Value], prefetches: list[PrefetchRows]
    ) -> list[StackSlot]:
        """Replace each of a block's scores by `exp(score - shift)`, and return their sums for each vector of queries.

        This loop is all arithmetic and leaves the memory idle, so it also issues the prefetches.
        """
        b = self.b
        width = self.tile.width
        sums = [b.variable(b.constant(0, F32, b.lanes)) for _ in self.vector_offsets]
        prefetch_offsets = [self._prefetch_offsets(tile, rows.features) for rows in prefetches]
        with b.loop(keys) as key:
            for rows, offsets in zip(prefetches, prefetch_offsets, strict=True):
                for offset in offsets:
                    (rows.start + offset).prefetch(b.minimum(key, rows.last_row) * rows.stride)
            for at, shift, total in zip(self.vector_offsets, shifts, sums, strict=True):
                weight = softmax_exp(b, self.scores.load(key * width + at) - shift)
                self.scores.store(key * width + at, weight)
                total.value += weight
        return sums

    def _scale_and_mask(self, tile: _QueryTile, dots: Value, key: Value, at: int, in_range: Value) -> Value:
        """Turn one key's dot products with the vector of queries at `at` into scores: scale them and apply the masks.

        `in_range` says which of the lanes hold a query.
        """
        b = self.b
        kernel = self.kernel
        if kernel.mask is None:
            score = dots * kernel.scale
        else:
            score = b.fma(dots, kernel.scale, self._bias(tile, key, at, in_range))
        if kernel.causal:
            is_before_key = b.first_lanes(b.maximum(key - tile.first_query - at, 0))
            score = b.where(is_before_key, -math.inf, score)
        return score

    def _normalize_and_store(self, tile: _QueryTile) -> None:
        """Divide a tile of O by its row sum, and transpose it into the kernel's output."""
        b = self.b
        kernel = self.kernel
        width = self.tile.width
        row_sums = [tile.row_sum.load(at) for at in self.vector_offsets]
        zeroed = [self._gives_zeros(row_sum) for row_sum in row_sums]
        reciprocals = [1 / row_sum for row_sum in row_sums]
        with b.loop(self.value_features) as feature:
            for at, is_zeroed, reciprocal in zip(self.vector_offsets, zeroed, reciprocals, strict=True):
                offset = feature * width + at
                normalized = tile.output.load(feature * width + at) * reciprocal
                tile.output.store(offset, b.where(is_zeroed, 0, normalized))
        out = self.frame.at(kernel.out, tile.origin)
        out_stride = self.frame.stride(kernel.out, kernel.query)
        b.call(Transpose(), out, out_stride, tile.output, width, self.value_features, tile.queries, self.value_features)

    def _gives_zeros(self, row_sum: Value) -> Value:
        """Make the mask of the queries whose softmax is undefined and whose output, by `kernel.undefined`, is zeros.

        `row_sum` is zero for a query that sees no key, and NaN for one that has a NaN among its scores.
        """
        if self.kernel.undefined == "zero":
            return ~(row_sum > 0)
        has_no_keys = self.b.equal(self.frame.size(self.kernel.key.extent), 0)
        return self.b.equal(row_sum, 0) & (has_no_keys | (self.kernel.undefined == "unseen"))
