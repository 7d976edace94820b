"""Attention over pages, with one key to a lane, so that even a single query fills the vectors.

A task's rows are the heads that share one of the cache's, for a few tokens. Blocks of keys start at fixed positions,
so a row's bits don't depend on which rows it is computed with.
"""

import math
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Integer, Mask, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp
from tensorglass.ir.paging import PAGE
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, PagedAttentionKernel

F32 = DType.F32
# The values of this many keys are read once for each strip of features, and should stay in a 32 KiB L1 cache.
BLOCK_KEYS = 64
# The keys that a token is taken to have, in deciding whether the step is worth sharing among threads.
ASSUMED_KEYS = 512


def emit_paged_attention(frame: KernelFrame, kernel: PagedAttentionKernel) -> CpuWorkload:
    return _PagedAttention(frame, kernel).emit()


@dataclass(frozen=True)
class _Block:
    """The keys `low..high` of those from `origin` on, for the rows of `tokens` tokens from `token` on."""

    token: Value
    tokens: int
    origin: Value
    low: Value
    high: Value


class _PagedAttention:
    def __init__(self, frame: KernelFrame, kernel: PagedAttentionKernel) -> None:
        self.frame, self.b, self.kernel = frame, frame.b, kernel
        self.lanes, self.features = range(0, PAGE, frame.b.lanes), typical(kernel.value_feature.extent)
        self.width = -(-self.features // PAGE) * PAGE
        most = min(8, math.prod(frame.b.target.isa.tiles[0]) // len(self.lanes))
        group = typical(kernel.head.extent // kernel.cache_head.extent)
        self.heads = max(n for n in range(1, most + 1) if group % n == 0)
        self.tokens = most // self.heads
        # The heads vary slowest, so that each thread's stretch of tasks has both early tokens and late ones.
        self.counts = kernel.head.extent // self.heads, ceil_divide(kernel.token.extent, self.tokens)
        part, self.number = frame.split_task(*self.counts)
        self.head, self.cache_head = part * self.heads, part * self.heads // group
        self.scores, self.sums = frame.book("scores", most * BLOCK_KEYS), frame.book("sums", most * self.width)
        self.peaks, self.totals, self.decays = (
            frame.book(x, most * frame.b.lanes) for x in ("peaks", "totals", "decays")
        )

    def emit(self) -> CpuWorkload:
        b, kernel, first = self.b, self.kernel, self.number * self.tokens
        end = b.minimum(first + self.tokens, self.frame.size(kernel.token.extent))
        is_one_sequence = b.equal(self._of(kernel.starts, first), self._of(kernel.starts, end - 1))
        with b.if_else(b.equal(end - first, self.tokens) & is_one_sequence) as (together, apart):
            with together:
                self._attend(first, self.tokens)
            with apart, b.loop(end, first) as token:
                self._attend(token, 1)
        depth = kernel.feature.extent + self.features
        return CpuWorkload(
            self.counts[0] * self.counts[1], kernel.token.extent * kernel.head.extent * depth * ASSUMED_KEYS
        )

    def _of(self, access: Access, token: Value) -> Value:
        return self.frame.at(access, {self.kernel.token: token})[0]

    def _first_seen(self, position: Value) -> Value:
        return self.b.maximum(position + 1 - self.kernel.window, 0) if self.kernel.window else self.b.constant(0)

    def _page(self, access: Access, token: Value, key: Value) -> Pointer:
        frame, kernel = self.frame, self.kernel
        entry, entries = self._of(kernel.starts, token) + key // PAGE, frame.size(kernel.entry.extent)
        frame.fail_if((entry < 0) | (entry >= entries), 0, entry, entries)
        page = frame.at(kernel.table, {kernel.entry: entry})[0] + frame.at(kernel.layer, {})[0]
        frame.fail_if((page < 0) | (page >= (pages := frame.size(kernel.page.extent))), 0, page, pages)
        within = dict.fromkeys((kernel.slot, kernel.feature, kernel.value_feature), 0)
        return frame.at(access, {kernel.page: page, kernel.cache_head: self.cache_head, **within})

    def _attend(self, token: Value, tokens: int) -> None:
        b, kernel, rows = self.b, self.kernel, tokens * self.heads
        with b.loop(rows * self.width, step=b.lanes) as at:
            self.sums.store(at, 0)
        with b.loop(rows * b.lanes, step=b.lanes) as at:
            self.peaks.store(at, -math.inf)
            self.totals.store(at, 0)
        low, high = (
            self._first_seen(self._of(kernel.positions, token)),
            self._of(kernel.positions, token + tokens - 1) + 1,
        )
        with b.loop(high, low & -BLOCK_KEYS, BLOCK_KEYS) as origin:
            block = _Block(token, tokens, origin, b.maximum(low, origin), b.minimum(high, origin + BLOCK_KEYS))
            self._score(block)
            with b.loop(rows) as row:
                self._soften(block, row)
            self._weigh(block)
        with b.loop(rows) as row:
            number = (token + row // self.heads) * self.frame.size(kernel.head.extent) + self.head + row % self.heads
            total = b.reduce_lanes(self.totals.load(row * b.lanes), lambda x, y: x + y)
            for at, mask in b.vectors(self.features):
                self.frame.buffers[0].store(
                    number * self.features + at, self.sums.load(row * self.width + at) / total, mask
                )

    def _score(self, block: _Block) -> None:
        b, frame, kernel = self.b, self.frame, self.kernel
        queries = [
            frame.at(kernel.q, {kernel.token: block.token + n, kernel.head: self.head + head, kernel.feature: 0})
            for n in range(block.tokens)
            for head in range(self.heads)
        ]
        with b.loop(block.high, block.low & -PAGE, PAGE) as key:
            keys, stride = self._page(kernel.keys, block.token, key), frame.stride(kernel.keys, kernel.feature)
            sums = [[b.variable(b.constant(0, F32, b.lanes)) for _ in self.lanes] for _ in queries]
            with b.loop(frame.size(kernel.feature.extent)) as feature:
                right = [keys.load(feature * stride + at) for at in self.lanes]
                for query, totals in zip(queries, sums, strict=True):
                    for total, vector in zip(totals, right, strict=True):
                        total.value = b.fma(query[feature], vector, total.value)
            for row, totals in enumerate(sums):
                for at, total in zip(self.lanes, totals, strict=True):
                    self.scores.store(key - block.origin + (row * BLOCK_KEYS + at), total.value * kernel.scale)

    def _soften(self, block: _Block, row: Value) -> None:
        """Turn a row's scores into weights relative to its highest so far. A page's other slots may hold anything."""
        b, scores, own = self.b, self.scores + (row * BLOCK_KEYS - block.origin), row * self.b.lanes
        position = self._of(self.kernel.positions, block.token + row // self.heads)
        before = self.peaks.load(own)
        peak = b.variable(before)
        with b.loop(block.high, block.low & -PAGE, b.lanes) as key:
            is_seen = b.first_lanes(b.maximum(position + 1 - key, 0))
            if self.kernel.window:
                is_seen &= ~b.first_lanes(b.maximum(self._first_seen(position) - key, 0))
            scores.store(key, score := b.where(is_seen, scores.load(key), -math.inf))
            peak.value = b.maximum(score, peak.value)
        self.peaks.store(own, highest := b.broadcast(b.reduce_lanes(peak.value, b.maximum)))
        shift = b.where(b.equal(highest, -math.inf), 0, highest)
        self.decays.store(own, decay := softmax_exp(b, before - shift))
        total = b.variable(self.totals.load(own) * decay)
        with b.loop(block.high, block.low & -PAGE, b.lanes) as key:
            scores.store(key, weight := softmax_exp(b, scores.load(key) - shift))
            total.value += weight
        self.totals.store(own, total.value)

    def _weigh(self, block: _Block) -> None:
        b, kernel, rows = self.b, self.kernel, range(block.tokens * self.heads)
        with b.loop(self.width, step=PAGE) as strip:
            masks = [self._mask(strip + at) for at in self.lanes]
            places = [[self.sums + (strip + (row * self.width + at)) for at in self.lanes] for row in rows]
            sums = [[b.variable(x.load(0) * self.decays.load(row * b.lanes)) for x in places[row]] for row in rows]
            with b.loop(block.high, block.low & -PAGE, PAGE) as first:
                values = self._page(kernel.values, block.token, first) + strip
                with b.loop(b.minimum(block.high - first, PAGE), b.maximum(block.low - first, 0)) as slot:
                    start = slot * self.frame.stride(kernel.values, kernel.slot)
                    right = [values.load(start + at, mask) for at, mask in zip(self.lanes, masks, strict=True)]
                    for row in rows:
                        weight = self.scores[first - block.origin + slot + row * BLOCK_KEYS]
                        for total, vector in zip(sums[row], right, strict=True):
                            total.value = b.fma(weight, vector, total.value)
            for row in rows:
                for place, total in zip(places[row], sums[row], strict=True):
                    place.store(0, total.value)

    def _mask(self, feature: Integer) -> Mask:
        return None if self.features == self.width else self.b.first_lanes(self.b.maximum(self.features - feature, 0))
