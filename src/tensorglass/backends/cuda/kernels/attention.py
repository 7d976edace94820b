"""Emits the Triton kernel for attention. As in FlashAttention, an online softmax means that no score is stored."""

import math

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, dot, reduce
from tensorglass.backends.cuda.kernels.tiles import MIN_DOT_SIDE, load_tile, tile_masks, tile_offsets
from tensorglass.backends.cuda.kernels.writer import F32, Integer, MaskedRange, TritonValue, TritonWriter, block_size
from tensorglass.ir.sizes import Size, ceil_divide, product
from tensorglass.schedule.kernels import AttentionKernel


def emit_attention(w: TritonWriter, kernel: AttentionKernel) -> Size:
    """Emit an attention kernel, and return its number of programs."""
    emitter = _TritonAttention(w, kernel)
    emitter.emit()
    return product(emitter.grid)


class _TritonAttention:
    """Emits the program that computes one tile of attention's output: a block of one head's queries and features."""

    def __init__(self, w: TritonWriter, kernel: AttentionKernel) -> None:
        """Choose the block sizes, and emit the statements that find the program's tile."""
        self.w = w
        self.kernel = kernel
        self.dtype = w.dtypes[0]
        side = 64 if self.dtype.is_half else 32  # Exact float32 can't use tensor cores, and its larger blocks spill.
        self.block_q = block_size(kernel.query.extent, side, MIN_DOT_SIDE)
        self.block_kv = block_size(kernel.key.extent, side, MIN_DOT_SIDE)
        self.block_d = block_size(kernel.feature.extent, 2 * side, MIN_DOT_SIDE)
        self.block_dv = block_size(kernel.value_feature.extent, 2 * side, MIN_DOT_SIDE)
        self.grid = (
            kernel.batch.extent,
            kernel.head.extent,
            ceil_divide(kernel.query.extent, self.block_q),
            ceil_divide(kernel.value_feature.extent, self.block_dv),
        )
        batch, head, self.query_block, feature_block = w.grid_index(*self.grid)
        self.batch_and_head = {kernel.batch: MaskedRange(batch), kernel.head: MaskedRange(head)}
        self.queries = w.masked_range(self.query_block, self.block_q, 0, kernel.query.extent, unit=self.block_q)
        self.value_features = w.masked_range(
            feature_block, self.block_dv, 1, kernel.value_feature.extent, unit=self.block_dv
        )

    def emit(self) -> None:
        """Emit the loop over blocks of keys, which accumulates the weighted values, and then the store."""
        w = self.w
        kernel = self.kernel
        row_max = w.block(-math.inf, F32, {0: self.block_q})
        row_sum = w.block(0, F32, {0: self.block_q})
        accumulator = w.block(0, F32, {0: self.block_q, 1: self.block_dv})
        key_count = w.size(kernel.key.extent)
        key_end = w.minimum(key_count, (self.query_block + 1) * self.block_q) if kernel.causal else key_count
        with w.loop(key_end, self.block_kv) as key_start:
            keys_as_rows = w.masked_range(key_start, self.block_kv, 0, kernel.key.extent)
            keys_as_columns = w.masked_range(key_start, self.block_kv, 1, kernel.key.extent)
            scores = self._mask_scores(self._scores(keys_as_columns), keys_as_columns)

            # The maximum ignores a NaN score, which spreads through the sums instead.
            block_max = w.let(f"tl.max({scores}, 1, keep_dims=True)", F32)
            new_max = w.maximum(block_max, row_max)
            shift = w.where(w.equal(new_max, -math.inf), 0, new_max)
            rescale = w.let(f"tl.exp({row_max - shift})", F32)
            weights = w.let(f"tl.exp({scores - shift})", F32)

            v_ranges = self.batch_and_head | {kernel.value_feature: self.value_features, kernel.key: keys_as_rows}
            v = load_tile(w, kernel.v, v_ranges, (self.block_kv, self.block_dv))
            rescaled = accumulator * rescale
            w.assign(accumulator, dot(w, rescaled, TritonMath(w).convert(weights, self.dtype), v))
            w.assign(row_sum, row_sum * rescale + reduce(w, weights, "sum", 1))
            w.assign(row_max, new_max)
        self._store(accumulator, row_sum, key_count)

    def _scores(self, keys: MaskedRange) -> TritonValue:
        """Emit `scale * q @ k.T` for the program's queries and one block of keys."""
        w = self.w
        kernel = self.kernel
        scores = w.block(0, F32, {0: self.block_q, 1: self.block_kv})
        with w.loop(w.size(kernel.feature.extent), self.block_d) as feature_start:
            features_as_rows = w.masked_range(feature_start, self.block_d, 0, kernel.feature.extent)
            features_as_columns = w.masked_range(feature_start, self.block_d, 1, kernel.feature.extent)
            q_ranges = self.batch_and_head | {kernel.query: self.queries, kernel.feature: features_as_columns}
            k_ranges = self.batch_and_head | {kernel.key: keys, kernel.feature: features_as_rows}
            q = load_tile(w, kernel.q, q_ranges, (self.block_q, self.block_d))
            k = load_tile(w, kernel.k, k_ranges, (self.block_d, self.block_kv))
            w.assign(scores, dot(w, scores, q, k))
        return scores * kernel.scale

    def _mask_scores(self, scores: TritonValue, keys: MaskedRange) -> TritonValue:
        """Add the model's mask to `scores`, and give -inf to keys that are out of bounds or hidden by causality."""
        w = self.w
        kernel = self.kernel
        if kernel.mask:
            mask_ranges = self.batch_and_head | {kernel.query: self.queries, kernel.key: keys}
            scores += load_tile(w, kernel.mask, mask_ranges, (self.block_q, self.block_kv))
        causal_mask = (keys.positions <= self.queries.positions) if kernel.causal else None
        is_visible = w.all_of(keys.mask, causal_mask)
        return scores if is_visible is None else w.where(is_visible, scores, -math.inf)

    def _store(self, accumulator: TritonValue, row_sum: TritonValue, key_count: Integer) -> None:
        """Divide the accumulated values by the softmax's row sum, and store them.

        Where the softmax is undefined, `kernel.undefined` says whether the row is zero or NaN.
        """
        w = self.w
        kernel = self.kernel
        has_no_keys = w.equal(w.as_block(key_count), 0)
        if kernel.undefined == "zero":
            is_zero_row = ~(row_sum > 0)
        else:
            sees_no_key = w.equal(row_sum, 0)
            is_zero_row = sees_no_key & (has_no_keys | (kernel.undefined == "unseen"))
        ranges = self.batch_and_head | {kernel.query: self.queries, kernel.value_feature: self.value_features}
        offsets = tile_offsets(w, kernel.out, ranges)
        normalized = w.where(is_zero_row, 0, accumulator / row_sum)
        result = TritonMath(w).convert(normalized, self.dtype)
        w.store(offsets, result, (self.block_q, self.block_dv), *tile_masks(ranges))
