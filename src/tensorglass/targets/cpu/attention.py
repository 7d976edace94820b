"""Attention, a block of keys at a time with a running softmax, so that the score matrix is never stored.

A task takes a few vectors of queries, one query to a lane, and works on the transposed problem. Then keys and values
are read where they lie, and softmax needs no sum across lanes.
"""

import math

from tensorglass.ir.sizes import Axis, ceil_divide, minimum, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, AttentionKernel
from tensorglass.targets.cpu.builder import Integer, Pointer, Value
from tensorglass.targets.cpu.frame import Frame, Needs
from tensorglass.targets.cpu.tiles import TileProduct, Transpose, row_addresses
from tensorglass.targets.cpu.vector_math import exp_of_score

F32 = DType.F32
# A block's scores, with the queries and the sums, should stay in a 32 KiB L1 cache. A multiple of every tile's rows.
BLOCK_KEYS = 144


def emit_attention(frame: Frame, kernel: AttentionKernel) -> Needs:
    return _Attention(frame, kernel).emit()


class _Attention:
    def __init__(self, frame: Frame, kernel: AttentionKernel) -> None:
        self.frame, self.b, self.kernel = frame, frame.b, kernel
        b = frame.b
        self.tile = tile = b.target.isa.tile_for(typical(kernel.query.extent))
        self.counts = kernel.batch.extent, kernel.head.extent, ceil_divide(kernel.query.extent, tile.width)
        batch, head, block = frame.split_task(*self.counts)
        self.first_query = block * tile.width
        self.queries = b.minimum(tile.width, frame.size(kernel.query.extent) - self.first_query)
        self.origin: dict[Axis, Integer] = {kernel.batch: batch, kernel.head: head, kernel.query: self.first_query}
        self.origin |= {kernel.feature: 0, kernel.value_feature: 0}
        self.value_features = frame.size(kernel.value_feature.extent)
        self.q = frame.book("queries", kernel.feature.extent * tile.width)
        # A tile writes all its rows, even past the last that is wanted.
        keys, values = (ceil_divide(axis.extent, tile.rows) * tile.rows for axis in (kernel.key, kernel.value_feature))
        self.scores = frame.book("scores", minimum(keys, BLOCK_KEYS) * tile.width)
        self.sums = frame.book("sums", values * tile.width)
        self.lanes = range(0, tile.width, b.lanes)
        self.peaks = [b.variable(b.constant(-math.inf, F32, b.lanes)) for _ in self.lanes]
        self.totals = [b.variable(b.constant(0, F32, b.lanes)) for _ in self.lanes]

    def emit(self) -> Needs:
        b, frame, kernel, width = self.b, self.frame, self.kernel, self.tile.width
        features, keys = frame.size(kernel.feature.extent), frame.size(kernel.key.extent)
        q, q_stride = frame.at(kernel.q, self.origin), frame.stride(kernel.q, kernel.query)
        b.call(Transpose(), self.q, width, q, q_stride, self.queries, features, width)
        if kernel.causal:
            keys = b.minimum(keys, self.first_query + self.queries)
        with b.loop(keys, step=BLOCK_KEYS) as first:
            count = b.minimum(BLOCK_KEYS, keys - first)
            self._multiply(kernel.k, kernel.key, first, count, kernel.feature, 0, features, self.q, self.scores, 0)
            self._soften(first, count)
            rows = kernel.value_feature
            self._multiply(
                kernel.v, rows, 0, self.value_features, kernel.key, first, count, self.scores, self.sums, first
            )

        zeroed = [self._is_zeroed(total.value) for total in self.totals]
        factors = [1 / total.value for total in self.totals]
        with b.loop(self.value_features) as row:
            for lane, nothing, factor in zip(self.lanes, zeroed, factors, strict=True):
                self.sums.store(row * width + lane, b.where(nothing, 0, self.sums.load(row * width + lane) * factor))
        out, out_stride = frame.at(kernel.out, self.origin), frame.stride(kernel.out, kernel.query)
        b.call(Transpose(), out, out_stride, self.sums, width, self.value_features, self.queries, self.value_features)
        depth = kernel.feature.extent + kernel.value_feature.extent
        return Needs(product(self.counts), product([*self.counts, width, kernel.key.extent, depth]))

    def _is_zeroed(self, total: Value) -> Value:
        """`total` is zero for a query that sees no key, and NaN for one that has a NaN among its scores."""
        if self.kernel.undefined == "zero":
            return ~(total > 0)
        has_no_keys = self.b.equal(self.frame.size(self.kernel.key.extent), 0)
        return self.b.equal(total, 0) & (has_no_keys | (self.kernel.undefined == "unseen"))

    def _multiply(
        self,
        left: Access,
        rows: Axis,
        first_row: Integer,
        count: Integer,
        depth: Axis,
        start: Integer,
        length: Integer,
        right: Pointer,
        result: Pointer,
        accumulate: Integer,
    ) -> None:
        """`result[:count] = left[first_row:][:count, start:][:, :length] @ right`."""
        b, frame, tile = self.b, self.frame, self.tile
        helper = TileProduct(tile, strided=stride_along(left.offset, depth) != 1)
        with b.loop(count, step=tile.rows) as row:
            addresses = row_addresses(
                b, tile.rows, row, count, lambda at: frame.at(left, self.origin | {rows: at + first_row, depth: start})
            )
            c = result + row * tile.width
            b.call(helper, addresses, frame.stride(left, depth), right, length, c, accumulate, 0, 0)

    def _soften(self, first: Value, count: Value) -> None:
        """Turn a block's products into weights relative to the highest score so far, and rescale what came before."""
        b, width = self.b, self.tile.width
        before = [peak.value for peak in self.peaks]
        masks = [b.first_lanes(self.queries - lane) for lane in self.lanes]
        with b.loop(count) as row:
            for lane, peak, mask in zip(self.lanes, self.peaks, masks, strict=True):
                score = self._score(self.scores.load(row * width + lane), first + row, lane, mask)
                self.scores.store(row * width + lane, score)
                peak.value = b.maximum(score, peak.value)  # A NaN is passed over here, and spreads through the sums.

        shifts = [b.where(b.equal(peak.value, -math.inf), 0, peak.value) for peak in self.peaks]
        decays = [exp_of_score(b, old - shift) for old, shift in zip(before, shifts, strict=True)]
        added = [b.variable(b.constant(0, F32, b.lanes)) for _ in self.lanes]
        with b.loop(count) as row:
            for lane, shift, total in zip(self.lanes, shifts, added, strict=True):
                weight = exp_of_score(b, self.scores.load(row * width + lane) - shift)
                self.scores.store(row * width + lane, weight)
                total.value += weight
        for total, decay, more in zip(self.totals, decays, added, strict=True):
            total.value = b.fma(total.value, decay, more.value)
        with b.when(first > 0), b.loop(self.value_features) as row:
            for lane, decay in zip(self.lanes, decays, strict=True):
                self.sums.store(row * width + lane, self.sums.load(row * width + lane) * decay)

    def _score(self, products: Value, key: Value, lane: int, inside: Value) -> Value:
        b, kernel = self.b, self.kernel
        if kernel.mask is None:
            score = products * kernel.scale
        else:
            mask = self.frame.at(kernel.mask, self.origin | {kernel.key: key})
            per_key = stride_along(kernel.mask.offset, kernel.query) == 0
            score = b.fma(products, kernel.scale, mask[0] if per_key else mask.load(lane, inside))
        if kernel.causal:
            score = b.where(b.first_lanes(b.maximum(key - self.first_query - lane, 0)), -math.inf, score)
        return score
