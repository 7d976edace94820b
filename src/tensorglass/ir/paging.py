"""The operators for attention over a paged KV cache, which text generation uses."""

from dataclasses import dataclass

from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import minimum
from tensorglass.ir.types import DType, TensorType

# Tokens in a page. A page's keys for one feature fill whole vectors on every ISA.
PAGE = 16
# The types in which a KV cache may be stored, by name.
CACHE_DTYPES = {dtype.label: dtype for dtype in (DType.F32, DType.F16, DType.I8)}
# An int8 cache has two more features in each key: the exponents of that key's scale and of its value's.
SCALE_FEATURES = 2
# A scale is 2 ** (exponent / this). So one byte spans 2 ** ±21, and a scale is on average 6% larger than it need be.
SCALE_STEPS = 6

# A sequence's keys are dealt out to this many partitions, which different threads may compute.
PARTITIONS = 8
# The keys are dealt in stripes of this many. Merging a partition then costs about 2% of computing one stripe.
STRIPE = 256
# Only a batch's first tokens have a task for each partition. Any further ones are themselves tasks enough.
SPLIT_TOKENS = 8


@dataclass(frozen=True)
class PagedAttention(Operator):
    """Causal attention for a flat batch of tokens from several sequences, with keys and values in a paged KV cache.

    The operands are `(q[token, head, feature], keys, values, positions[token], starts[token], table[entry], layer[])`.
    A token attends to its own sequence up to its position, or to only the last `window` of those positions.

    `table` is the page table, and a token's start is its sequence's first entry there. Position `p` is in
    `page = table[start + p // PAGE] + layer`. Its key is `keys[page, head, :, p % PAGE]`, and its value is
    `values[page, head, p % PAGE]`. Adjacent query heads may share a KV head. The tokens of one sequence must be
    adjacent, in the order of their positions.

    With a `softcap`, each scaled score `s` becomes `softcap * tanh(s / softcap)`. More operands may follow. With
    `has_sinks`, `sinks[head]` is the score of one more key, whose value is zero. With `has_slopes`, each score then
    loses `slopes[head]` times the key's distance from the token (ALiBi).

    With `has_biases`, a last operand `biases[head, n]` is added to the scores by distance, as in T5. It is in the
    order of the keys: the entry of the token's own key is followed by `PAGE` that are never used. The first `PAGE`
    entries must be equal, and also serve every key that is further away.

    Cross-attention is the same operator. `starts` then leads to the pages of the encoder's output, and each token's
    position is the last of those.
    """

    scale: float
    window: int | None
    softcap: float | None = None
    has_sinks: bool = False
    has_slopes: bool = False
    has_biases: bool = False

    @property
    def head_operands(self) -> int:
        """The number of optional operands that have one element for each head."""
        return self.has_sinks + self.has_slopes

    def infer(self, *operands: TensorType) -> TensorType:
        q, keys, values, positions, starts, *_ = operands
        dtypes = [DType.F32, keys.dtype, keys.dtype] + [DType.I64] * 4
        self.require([x.dtype for x in operands[:7]] == dtypes, "float32 queries and int64 indices", operands)
        self.require(keys.dtype in CACHE_DTYPES.values(), "a KV cache of another type", operands)
        self.require([x.rank for x in operands[:7]] == [3, 4, 4, 1, 1, 1, 0], "other ranks", operands)
        key_features = q.shape[2] + (SCALE_FEATURES if keys.dtype is DType.I8 else 0)
        self.require(keys.shape[2:] == (key_features, PAGE) and q.shape[1] % keys.shape[1] == 0, "keys for q", operands)
        self.require(values.shape[:3] == (*keys.shape[:2], PAGE), "a value for each key", operands)
        self.require(positions.shape == starts.shape == q.shape[:1], "a position and a start for each token", operands)
        by_head = (TensorType(q.shape[1:2], DType.F32),) * self.head_operands
        optional = list(operands[7:])
        if self.has_biases:
            self.require(bool(optional) and _is_bias_table(optional.pop(), q), "a table of biases", operands)
        self.require(tuple(optional) == by_head, "a float32 sink or slope for each head", operands)
        return TensorType((*q.shape[:2], values.shape[3]), DType.F32)


def _is_bias_table(biases: TensorType, q: TensorType) -> bool:
    if biases.dtype is not DType.F32 or biases.rank != 2:
        return False
    heads, entries = biases.shape
    return heads == q.shape[1] and isinstance(entries, int) and entries >= 2 * PAGE


@dataclass(frozen=True)
class PartialAttention(PagedAttention):
    """The first of a paged attention's two steps: each partition's own softmax, for the first `SPLIT_TOKENS` tokens.

    The result is `[token, head, partition, :]`: the weighted sum of values, then the row max, then the row sum.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        tokens, heads, features = super().infer(*operands).shape
        return TensorType((minimum(tokens, SPLIT_TOKENS), heads, PARTITIONS, features + 2), DType.F32)


@dataclass(frozen=True)
class MergedAttention(PagedAttention):
    """The second step, whose last operand is the first's result. It merges that, and computes the other tokens."""

    def infer(self, *operands: TensorType) -> TensorType:
        return super().infer(*operands[:-1])
