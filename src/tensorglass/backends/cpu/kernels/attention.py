"""Attention, a block of keys at a time with a running softmax, so that the score matrix is never stored.

A task takes a few vectors of queries, one query to a lane, and works on the transposed problem. Then keys and values
need no transpose, and softmax no sum across lanes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame, Positions
from tensorglass.backends.cpu.kernels.matmul import MIN_TASKS, even_blocks
from tensorglass.backends.cpu.kernels.microkernels import TileProduct, Transpose, row_addresses
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp
from tensorglass.ir.sizes import Axis, ceil_divide, minimum, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, AttentionKernel

F32 = DType.F32
# A block's scores, with the queries and the sums, should stay in a 32 KiB L1 cache. A multiple of every tile's rows.
BLOCK_KEYS = 144
# The most tiles of queries that share one copy of a block of keys and values. Their sums stay in a 256 KiB L2 cache.
MAX_STRIPS = 8
# Past this many, the processor sees a row as a stream and fetches the rest itself.
MAX_FETCHED_FEATURES = 128


def emit_attention(frame: KernelFrame, kernel: AttentionKernel) -> CpuWorkload:
    return _Attention(frame, kernel).emit()


class _Rows(NamedTuple):
    """A block of keys or of values: `address(key, feature)`, counted within the block, and each one's stride."""

    address: Callable[[Integer, Integer], Pointer]
    key_stride: Integer
    feature_stride: Integer


class _Coming(NamedTuple):
    """Rows that are needed soon. They lie too far apart for the processor to foresee."""

    start: Pointer
    stride: Integer
    last: Integer
    length: int


class _Attention:
    def __init__(self, frame: KernelFrame, kernel: AttentionKernel) -> None:
        self.frame, self.b, self.kernel = frame, frame.b, kernel
        self.tile = tile = frame.b.target.isa.tile_for(typical(kernel.query.extent))
        strips, heads = ceil_divide(kernel.query.extent, tile.width), kernel.batch.extent * kernel.head.extent
        most = max(1, min(MAX_STRIPS, typical(strips), typical(heads * strips) // MIN_TASKS))
        groups, self.strips = even_blocks(strips, most, 1)
        self.counts = kernel.batch.extent, kernel.head.extent, groups
        batch, head, group = frame.split_task(*self.counts)
        self.start = group * frame.size(self.strips * tile.width)
        self.end = frame.b.minimum(self.start + frame.size(self.strips * tile.width), frame.size(kernel.query.extent))
        self.origin: dict[Axis, Integer] = {kernel.batch: batch, kernel.head: head}
        self.origin |= {kernel.feature: 0, kernel.value_feature: 0}
        self.value_features, self.lanes = frame.size(kernel.value_feature.extent), range(0, tile.width, frame.b.lanes)
        # A tile writes all its rows, even past the last that is wanted.
        self.scores = frame.book("scores", (minimum(kernel.key.extent, BLOCK_KEYS) + tile.rows) * tile.width)
        heights = {
            "queries": kernel.feature.extent,
            "sums": kernel.value_feature.extent + tile.rows,
            "peaks": 1,
            "totals": 1,
        }
        self.by_strip = [(frame.book(name, self.strips * n * tile.width), n) for name, n in heights.items()]

    def each_strip(self) -> Iterator[None]:
        """Emit the caller's code for each tile's width of the task's queries, with this object turned to it."""
        b, width = self.b, self.tile.width
        with b.loop(self.end - self.start if self.strips != 1 else 1, step=width) as at:
            self.strip, self.first_query = at // width, self.start + at
            self.queries, self.origin[self.kernel.query] = (
                b.minimum(width, self.end - self.first_query),
                self.first_query,
            )
            self.q, self.sums, self.peaks, self.totals = (x + at * self.frame.size(n) for x, n in self.by_strip)
            yield

    def emit(self) -> CpuWorkload:
        b, frame, kernel, width = self.b, self.frame, self.kernel, self.tile.width
        features, keys = frame.size(kernel.feature.extent), frame.size(kernel.key.extent)
        for _ in self.each_strip():
            q, q_stride = frame.at(kernel.q, self.origin), frame.stride(kernel.q, kernel.query)
            b.call(Transpose(), self.q, width, q, q_stride, self.queries, features, width)
            for lane in self.lanes:
                self.peaks.store(lane, -math.inf)
                self.totals.store(lane, 0)
        keys = b.minimum(keys, self.end) if kernel.causal else keys
        with b.loop(keys, step=BLOCK_KEYS) as first:
            whole = b.minimum(BLOCK_KEYS, keys - first)
            k = self._block("keys", kernel.k, kernel.feature, first, whole)
            v = self._block("values", kernel.v, kernel.value_feature, first, whole)
            coming = self._coming_rows(first, is_last=first + BLOCK_KEYS >= keys)
            for _ in self.each_strip():
                count = b.minimum(whole, self.first_query + self.queries - first) if kernel.causal else whole
                with b.when(count > 0):
                    self._multiply(
                        lambda key: k.address(key, 0), count, k.feature_stride, features, self.q, self.scores, 0
                    )
                    self._soften(first, count, coming)
                    rows = self.value_features
                    self._multiply(
                        lambda row: v.address(0, row), rows, v.key_stride, count, self.scores, self.sums, first
                    )
        for _ in self.each_strip():
            self._write()
        depth = kernel.feature.extent + kernel.value_feature.extent
        return CpuWorkload(product(self.counts), product([*self.counts, self.strips, width, kernel.key.extent, depth]))

    def _block(self, name: str, access: Access, feature: Axis, first: Value, count: Value) -> _Rows:
        """One head's rows lie far apart, and so evict each other from the caches. A dense copy pays if it is reused."""
        b, frame, key = self.b, self.frame, self.kernel.key
        origin = {axis: at for axis, at in self.origin.items() if axis != self.kernel.query}
        strides = frame.stride(access, key), frame.stride(access, feature)
        rows = _Rows(lambda n, at: frame.at(access, origin | {key: first + n, feature: at}), *strides)
        if self.strips == 1 or stride_along(access.offset, feature) != 1:
            return rows
        copy, length = frame.book(name, minimum(key.extent, BLOCK_KEYS) * feature.extent), frame.size(feature.extent)
        with b.loop(count) as n:
            source = rows.address(n, 0)
            for at, mask in b.vectors(length):
                copy.store(n * length + at, source.load(at, mask), mask)
        return _Rows(lambda n, at: copy + (n * length + at), length, 1)

    def _coming_rows(self, first: Value, is_last: Value) -> list[_Coming]:
        """The next block's keys and values, or else the next task's. Also that task's queries, and our own results."""
        b, frame, kernel, height = self.b, self.frame, self.kernel, self.strips * self.tile.width
        batch, head, group = frame.split(frame.task + 1, *self.counts)
        last_query = self.end - self.start - 1
        query = b.minimum(first, last_query)  # Each block of keys takes its turn of the queries.
        own = self.origin | {kernel.key: first + BLOCK_KEYS, kernel.query: self.start + query}
        following: dict[Axis, Integer] = {**own, kernel.batch: batch, kernel.head: head, kernel.key: 0}
        following[kernel.query] = group * frame.size(height) + query
        block = {axis: b.where(is_last, following[axis], own[axis]) for axis in own}
        wanted: list[tuple[Access, Positions, Axis, Axis, Integer]] = [
            (kernel.k, block, kernel.key, kernel.feature, BLOCK_KEYS),
            (kernel.v, block, kernel.key, kernel.value_feature, BLOCK_KEYS),
        ]
        if self.strips != 1:
            wanted.append((kernel.q, following, kernel.query, kernel.feature, last_query - query))
            wanted.append((kernel.out, own, kernel.query, kernel.value_feature, last_query - query))
        return [
            _Coming(frame.at(access, at), frame.stride(access, axis), last, typical(feature.extent))
            for access, at, axis, feature, last in wanted
            if stride_along(access.offset, feature) == 1
        ]

    def _share_of_lines(self, length: int) -> list[Value]:
        """Where in a row those cache lines lie that this strip asks for."""
        lines = math.ceil(min(length, MAX_FETCHED_FEATURES) * F32.size / CACHE_LINE)
        each = math.ceil(lines / max(typical(self.strips), 1))
        return [(self.strip * each + n) % lines * (CACHE_LINE // F32.size) for n in range(each)]

    def _write(self) -> None:
        b, frame, kernel, width = self.b, self.frame, self.kernel, self.tile.width
        totals = [self.totals.load(lane) for lane in self.lanes]
        zeroed, factors = [*map(self._is_zeroed, totals)], [1 / total for total in totals]
        with b.loop(self.value_features) as row:
            for lane, nothing, factor in zip(self.lanes, zeroed, factors, strict=True):
                self.sums.store(row * width + lane, b.where(nothing, 0, self.sums.load(row * width + lane) * factor))
        out, out_stride = frame.at(kernel.out, self.origin), frame.stride(kernel.out, kernel.query)
        b.call(Transpose(), out, out_stride, self.sums, width, self.value_features, self.queries, self.value_features)

    def _is_zeroed(self, total: Value) -> Value:
        """`total` is zero for a query that sees no key, and NaN for one that has a NaN among its scores."""
        if self.kernel.undefined == "zero":
            return ~(total > 0)
        has_no_keys = self.b.equal(self.frame.size(self.kernel.key.extent), 0)
        return self.b.equal(total, 0) & (has_no_keys | (self.kernel.undefined == "unseen"))

    def _multiply(
        self,
        address: Callable[[Value], Pointer],
        count: Integer,
        stride: Integer,
        length: Integer,
        right: Pointer,
        result: Pointer,
        accumulate: Integer,
    ) -> None:
        """`result[:count] = left @ right`, where each row of `left` has an `address` and `length` elements."""
        b, tile = self.b, self.tile
        strided, short, row = not isinstance(stride, int) or stride != 1, -(-2 * tile.rows // 3), b.variable(0)
        known = stride if isinstance(stride, int) and strided else 0
        # Up to two shorter tiles end it, so that 32 rows in sixes are not computed as 36.
        with b.when(row.value < count), b.forever() as break_if:
            rest, c = count - row.value, result + row.value * tile.width
            addresses = row_addresses(b, tile.rows, row.value, count, address)
            with b.if_else((rest <= short) | ((rest > tile.rows) & (rest <= 2 * short))) as branches:
                for branch, height in zip(branches, (short, tile.rows), strict=True):
                    with branch:
                        helper = TileProduct(replace(tile, rows=height), strided, known_step=known)
                        b.call(helper, addresses, stride, right, length, c, accumulate, 0, 0)
                        row.value += height
            break_if(row.value >= count)

    def _soften(self, first: Value, count: Value, coming: list[_Coming]) -> None:
        """Turn a block's products into weights relative to the highest score so far, and rescale what came before."""
        b, width = self.b, self.tile.width
        before = [self.peaks.load(lane) for lane in self.lanes]
        peaks = [*map(b.variable, before)]
        masks = [b.first_lanes(self.queries - lane) for lane in self.lanes]
        with b.loop(count) as row:
            for lane, peak, mask in zip(self.lanes, peaks, masks, strict=True):
                score = self._score(self.scores.load(row * width + lane), first + row, lane, mask)
                self.scores.store(row * width + lane, score)
                peak.value = b.maximum(score, peak.value)  # A NaN is passed over here, and spreads through the sums.

        shifts = [b.where(b.equal(peak.value, -math.inf), 0, peak.value) for peak in peaks]
        decays = [softmax_exp(b, old - shift) for old, shift in zip(before, shifts, strict=True)]
        added = [b.variable(b.constant(0, F32, b.lanes)) for _ in self.lanes]
        shares = [(rows, self._share_of_lines(rows.length)) for rows in coming]
        with b.loop(count) as row:
            for rows, offsets in shares:  # This loop is all arithmetic, and leaves the memory idle.
                for offset in offsets:
                    (rows.start + offset).prefetch(b.minimum(row, rows.last) * rows.stride)
            for lane, shift, total in zip(self.lanes, shifts, added, strict=True):
                weight = softmax_exp(b, self.scores.load(row * width + lane) - shift)
                self.scores.store(row * width + lane, weight)
                total.value += weight
        for lane, peak, decay, more in zip(self.lanes, peaks, decays, added, strict=True):
            self.peaks.store(lane, peak.value)
            self.totals.store(lane, b.fma(self.totals.load(lane), decay, more.value))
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
            score = b.fma(
                products,
                kernel.scale,
                mask[0] if per_key else mask.load(lane, None if kernel.query.extent % self.tile.width == 0 else inside),
            )
        if kernel.causal:
            score = b.where(b.first_lanes(b.maximum(key - self.first_query - lane, 0)), -math.inf, score)
        return score
