"""The operator for attention over a paged KV cache, which text generation uses."""

from dataclasses import dataclass

from tensorglass.ir.operators import Operator
from tensorglass.ir.types import DType, TensorType

# Tokens in a page. A page's keys for one feature fill whole vectors on every ISA.
PAGE = 16
# The types in which a KV cache may be stored, by name.
CACHE_DTYPES = {dtype.label: dtype for dtype in (DType.F32, DType.F16)}


@dataclass(frozen=True)
class PagedAttention(Operator):
    """Causal attention for a flat batch of tokens from several sequences, with keys and values in a paged KV cache.

    The operands are `(q[token, head, feature], keys, values, positions[token], starts[token], table[entry], layer[])`.
    A token attends to its own sequence up to its position, or to only the last `window` of those positions.

    `table` is the page table, and a token's start is its sequence's first entry there. Position `p` is in
    `page = table[start + p // PAGE] + layer`. Its key is `keys[page, head, :, p % PAGE]`, and its value is
    `values[page, head, p % PAGE]`. Adjacent query heads may share a KV head. The tokens of one sequence must be
    adjacent, in the order of their positions.
    """

    scale: float
    window: int | None

    def infer(self, *operands: TensorType) -> TensorType:
        q, keys, values, positions, starts, *_ = operands
        dtypes = [DType.F32, keys.dtype, keys.dtype] + [DType.I64] * 4
        self.require([x.dtype for x in operands] == dtypes, "float32 queries and int64 indices", operands)
        self.require(keys.dtype in CACHE_DTYPES.values(), "a KV cache of another type", operands)
        self.require([x.rank for x in operands] == [3, 4, 4, 1, 1, 1, 0], "other ranks", operands)
        self.require(keys.shape[2:] == (q.shape[2], PAGE) and q.shape[1] % keys.shape[1] == 0, "keys for q", operands)
        self.require(values.shape[:3] == (*keys.shape[:2], PAGE), "a value for each key", operands)
        self.require(positions.shape == starts.shape == q.shape[:1], "a position and a start for each token", operands)
        return TensorType((*q.shape[:2], values.shape[3]), DType.F32)
