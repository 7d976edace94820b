"""Causal attention over a paged KV cache, as in vLLM's PagedAttention, with an online softmax.

A task takes a few tokens, and query heads that share one KV head. Each (token, head) pair is a row:

    for each block of keys that the rows can see:
        S = scale * Q @ K^T, one page at a time
        for each row: mask S, update the row max and the row sum, and set P = exp(S - row max)
        O = O * correction + P @ V, one strip of features at a time
    divide O by the row sum, and store it

S has one key in each lane, so even a single query fills the vectors. Blocks of keys start at fixed positions, so a
row's result is the same, bit for bit, whichever rows it is computed with.
"""

import math
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Integer, Mask, Pointer, StackSlot, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp, widen
from tensorglass.ir.paging import PAGE
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, PagedAttentionKernel

F32 = DType.F32
# The values of this many keys are read once for each strip of features, and should stay in a 32 KiB L1 cache.
BLOCK_KEYS = 64
# The keys that a token is assumed to have, in deciding whether the step is worth running on the thread pool.
ASSUMED_KEYS = 512
# As in a GEMM's register tile, each row's address takes a general register.
MAX_ROWS = 8


def emit_paged_attention(frame: KernelFrame, kernel: PagedAttentionKernel) -> CpuWorkload:
    return _CpuPagedAttentionEmitter(frame, kernel).emit()


@dataclass(frozen=True)
class _PagedKeyBlock:
    """One block of keys, for the rows of `tokens` tokens from `first_token` on.

    The block starts at position `origin`, a multiple of `BLOCK_KEYS`. The rows see only its keys `first_key..end_key`.
    """

    first_token: Value
    tokens: int
    origin: Value
    first_key: Value
    end_key: Value


class _CpuPagedAttentionEmitter:
    """The emitter of the paged attention kernel. Making one chooses a task's rows and books the scratch space."""

    def __init__(self, frame: KernelFrame, kernel: PagedAttentionKernel) -> None:
        b = frame.b
        self.frame = frame
        self.b = b
        self.kernel = kernel
        # The vectors that make up `PAGE` elements: a page of keys, or a strip of features.
        self.vector_offsets = range(0, PAGE, b.lanes)
        self.features = typical(kernel.value_feature.extent)
        self.padded_features = math.ceil(self.features / PAGE) * PAGE

        accumulator_registers = math.prod(b.target.isa.tiles[0])
        max_rows = min(MAX_ROWS, accumulator_registers // len(self.vector_offsets))
        heads_per_kv_head = typical(kernel.head.extent // kernel.kv_head.extent)
        self.heads = max(n for n in range(1, max_rows + 1) if heads_per_kv_head % n == 0)
        self.tokens = max_rows // self.heads
        # The heads vary slowest, so that each thread's range of tasks has both early tokens and late ones.
        self.head_blocks = kernel.head.extent // self.heads
        self.token_blocks = ceil_divide(kernel.token.extent, self.tokens)
        head_block, self.token_block = frame.unravel_task(self.head_blocks, self.token_blocks)
        self.first_head = head_block * self.heads
        self.kv_head = head_block * self.heads // heads_per_kv_head

        self.scores = frame.book("scores", max_rows * BLOCK_KEYS)
        self.output = frame.book("sums", max_rows * self.padded_features)
        # These have a vector for each row. The row sum's lanes are partial sums, and the others' lanes are all equal.
        self.row_max = frame.book("peaks", max_rows * b.lanes)
        self.row_sum = frame.book("totals", max_rows * b.lanes)
        self.corrections = frame.book("decays", max_rows * b.lanes)

    def emit(self) -> CpuWorkload:
        """Emit one task. Its tokens are computed together if they are a full block of one sequence, or else singly."""
        b = self.b
        kernel = self.kernel
        first, end = self.frame.block_range(self.token_block, self.tokens, kernel.token.extent)
        is_one_sequence = b.equal(self._load(kernel.starts, first), self._load(kernel.starts, end - 1))
        is_full = b.equal(end - first, self.tokens)
        with b.if_else(is_full & is_one_sequence) as (together, singly):
            with together:
                self._attend(first, self.tokens)
            with singly, b.loop(end, start=first) as token:
                self._attend(token, 1)
        work_per_score = kernel.feature.extent + self.features
        return CpuWorkload(
            tasks=self.head_blocks * self.token_blocks,
            work=kernel.token.extent * kernel.head.extent * work_per_score * ASSUMED_KEYS,
        )

    def _load(self, access: Access, token: Value) -> Value:
        """Load a token's element of an operand that has one for each token."""
        return self.frame.at(access, {self.kernel.token: token})[0]

    def _as_float32(self, x: Value) -> Value:
        return widen(self.b, x) if x.dtype.is_half else x

    def _window_start(self, position: Value) -> Value:
        """Compute the first key that the token at `position` sees: zero, unless there is a sliding window."""
        if not self.kernel.window:
            return self.b.constant(0)
        return self.b.maximum(position + 1 - self.kernel.window, 0)

    def _page(self, access: Access, token: Value, key: Value) -> Pointer:
        """Look up in the page table the page of K or V that holds `key` of a token's sequence, with bounds checks."""
        frame = self.frame
        kernel = self.kernel
        entry = self._load(kernel.starts, token) + key // PAGE
        entries = frame.size(kernel.entry.extent)
        frame.fail_if((entry < 0) | (entry >= entries), 0, entry, entries)
        page = frame.at(kernel.table, {kernel.entry: entry})[0] + frame.at(kernel.layer, {})[0]
        is_negative = page < 0
        pages = frame.size(kernel.page.extent)
        frame.fail_if(is_negative | (page >= pages), 0, page, pages)
        page_start = dict.fromkeys((kernel.slot, kernel.feature, kernel.value_feature), 0)
        return frame.at(access, {kernel.page: page, kernel.kv_head: self.kv_head, **page_start})

    def _attend(self, first_token: Value, tokens: int) -> None:
        """Compute and store attention for the task's heads of `tokens` consecutive tokens of one sequence."""
        b = self.b
        positions = self.kernel.positions
        rows = tokens * self.heads
        with b.loop(rows * self.padded_features, step=b.lanes) as at:
            self.output.store(at, 0)
        with b.loop(rows * b.lanes, step=b.lanes) as at:
            self.row_max.store(at, -math.inf)
            self.row_sum.store(at, 0)
        first_key = self._window_start(self._load(positions, first_token))
        end_key = self._load(positions, first_token + tokens - 1) + 1
        with b.loop(end_key, start=first_key & -BLOCK_KEYS, step=BLOCK_KEYS) as origin:
            block = _PagedKeyBlock(
                first_token=first_token,
                tokens=tokens,
                origin=origin,
                first_key=b.maximum(first_key, origin),
                end_key=b.minimum(end_key, origin + BLOCK_KEYS),
            )
            self._compute_scores(block)
            with b.loop(rows) as row:
                self._online_softmax(block, row)
            self._accumulate_values(block)
        with b.loop(rows) as row:
            self._normalize_and_store(first_token, row)

    def _compute_scores(self, block: _PagedKeyBlock) -> None:
        """Store each row's scaled dot products with the block's keys, a whole page at a time."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        queries = []
        for token in range(block.tokens):
            for head in range(self.heads):
                position = {kernel.token: block.first_token + token, kernel.head: self.first_head + head}
                queries.append(frame.at(kernel.q, {**position, kernel.feature: 0}))
        with b.loop(block.end_key, start=block.first_key & -PAGE, step=PAGE) as key:
            keys = self._page(kernel.keys, block.first_token, key)
            feature_stride = frame.stride(kernel.keys, kernel.feature)
            accumulators = [[b.variable(b.constant(0, F32, b.lanes)) for _ in self.vector_offsets] for _ in queries]
            with b.loop(frame.size(kernel.feature.extent)) as feature:
                key_vectors = [self._as_float32(keys.load(feature * feature_stride + at)) for at in self.vector_offsets]
                for query, row_accumulators in zip(queries, accumulators, strict=True):
                    for acc, key_vector in zip(row_accumulators, key_vectors, strict=True):
                        acc.value = b.fma(query[feature], key_vector, acc.value)
            for row, row_accumulators in enumerate(accumulators):
                for at, acc in zip(self.vector_offsets, row_accumulators, strict=True):
                    self.scores.store(key - block.origin + (row * BLOCK_KEYS + at), acc.value * kernel.scale)

    def _online_softmax(self, block: _PagedKeyBlock, row: Value) -> None:
        """Turn one row's scores into `exp(score - row max)`, and update its row max, row sum and correction factor.

        Keys that the row can't see are masked first, since a page's other slots may hold anything.
        """
        b = self.b
        scores = self.scores + (row * BLOCK_KEYS - block.origin)  # Indexed by a key's position.
        row_offset = row * b.lanes
        position = self._load(self.kernel.positions, block.first_token + row // self.heads)
        old_max = self.row_max.load(row_offset)
        lane_max = b.variable(old_max)
        with b.loop(block.end_key, start=block.first_key & -PAGE, step=b.lanes) as key:
            is_visible = b.first_lanes(b.maximum(position + 1 - key, 0))
            if self.kernel.window:
                is_visible &= ~b.first_lanes(b.maximum(self._window_start(position) - key, 0))
            score = b.where(is_visible, scores.load(key), -math.inf)
            scores.store(key, score)
            lane_max.value = b.maximum(score, lane_max.value)
        new_max = b.broadcast(b.reduce_lanes(lane_max.value, b.maximum))
        self.row_max.store(row_offset, new_max)

        # Where every score so far is -inf, subtracting the max would give NaN.
        shift = b.where(b.equal(new_max, -math.inf), 0, new_max)
        correction = softmax_exp(b, old_max - shift)
        self.corrections.store(row_offset, correction)
        row_sum = b.variable(self.row_sum.load(row_offset) * correction)
        with b.loop(block.end_key, start=block.first_key & -PAGE, step=b.lanes) as key:
            weight = softmax_exp(b, scores.load(key) - shift)
            scores.store(key, weight)
            row_sum.value += weight
        self.row_sum.store(row_offset, row_sum.value)

    def _accumulate_values(self, block: _PagedKeyBlock) -> None:
        """Compute `O = O * correction + P @ V` for one block, holding a strip of `PAGE` features in registers."""
        b = self.b
        with b.loop(self.padded_features, step=PAGE) as strip:
            masks = [self._feature_mask(strip + at) for at in self.vector_offsets]
            outputs = [self._output_vectors(row, strip) for row in range(block.tokens * self.heads)]
            accumulators = [self._load_corrected(row, vectors) for row, vectors in enumerate(outputs)]
            with b.loop(block.end_key, start=block.first_key & -PAGE, step=PAGE) as page_key:
                values = self._page(self.kernel.values, block.first_token, page_key) + strip
                end_slot = b.minimum(block.end_key - page_key, PAGE)
                first_slot = b.maximum(block.first_key - page_key, 0)
                with b.loop(end_slot, start=first_slot) as slot:
                    start = slot * self.frame.stride(self.kernel.values, self.kernel.slot)
                    value_vectors = [
                        self._as_float32(values.load(start + at, mask))
                        for at, mask in zip(self.vector_offsets, masks, strict=True)
                    ]
                    for row, row_accumulators in enumerate(accumulators):
                        weight = self.scores[page_key - block.origin + slot + row * BLOCK_KEYS]
                        for acc, value_vector in zip(row_accumulators, value_vectors, strict=True):
                            acc.value = b.fma(weight, value_vector, acc.value)
            for vectors, row_accumulators in zip(outputs, accumulators, strict=True):
                for vector, acc in zip(vectors, row_accumulators, strict=True):
                    vector.store(0, acc.value)

    def _output_vectors(self, row: int, strip: Value) -> list[Pointer]:
        """Compute the address of each vector in one row's strip of O."""
        return [self.output + (strip + (row * self.padded_features + at)) for at in self.vector_offsets]

    def _load_corrected(self, row: int, vectors: list[Pointer]) -> list[StackSlot]:
        """Load a row's `vectors` of O into accumulators, multiplied by the row's correction factor."""
        return [self.b.variable(vector.load(0) * self.corrections.load(row * self.b.lanes)) for vector in vectors]

    def _feature_mask(self, feature: Integer) -> Mask:
        """Make the mask of the vector of V that starts at `feature`, or return None if no strip is padded."""
        if self.features == self.padded_features:
            return None
        return self.b.first_lanes(self.b.maximum(self.features - feature, 0))

    def _normalize_and_store(self, first_token: Value, row: Value) -> None:
        """Divide one row of O by its row sum, and store it at its token and head in the kernel's output."""
        b = self.b
        token = first_token + row // self.heads
        output_row = token * self.frame.size(self.kernel.head.extent) + self.first_head + row % self.heads
        row_sum = b.reduce_lanes(self.row_sum.load(row * b.lanes), lambda x, y: x + y)
        for at, mask in b.vectors(self.features):
            offset = output_row * self.features + at
            normalized = self.output.load(row * self.padded_features + at) / row_sum
            self.frame.buffers[0].store(offset, normalized, mask)
