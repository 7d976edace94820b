"""Attention over a ragged batch: sequences of different lengths, packed end to end with no padding."""

from dataclasses import dataclass
from typing import Literal

from tensorglass.ir.operators import Attention
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType, TensorType

# Which of each sequence's tokens have a query.
SpanQueries = Literal["all", "first", "last"]


@dataclass(frozen=True, kw_only=True)
class SpanAttention(Attention):
    """`Attention` in which each token sees only its own sequence, as FlashAttention's "varlen" form has it.

    The operands are `(q, k, v, firsts, lasts)`, with an optional mask after `v`. The first three have a batch of one,
    with the tokens of all sequences along their position axis. Sequence `n` is the tokens from `firsts[n]` to
    `lasts[n]` inclusive, which are at most `longest`. The sequences cover all the tokens.

    The mask is `[sequence, head, longest, longest]`. It and `causal` count positions from a sequence's first token.
    Unless `queries` is "all", `q` and the result have one position for each sequence.
    """

    longest: Size
    queries: SpanQueries = "all"

    def infer(self, *operands: TensorType) -> TensorType:
        q, k, v, *mask, firsts, lasts = operands
        self.require(firsts == lasts and firsts.rank == 1 and firsts.dtype is DType.I64, "int64 spans", operands)
        self.require(all(x.rank == 4 and x.dtype is DType.F32 for x in (q, k, v, *mask)), "float32", operands)
        (sequences,) = firsts.shape
        _, heads, tokens, features = k.shape
        rows = tokens if self.queries == "all" else sequences
        self.require(q.shape == (1, heads, rows, features), "queries that match the keys", operands)
        self.require(v.shape[:3] == k.shape[:3] == (1, heads, tokens), "a value for each key", operands)
        full_mask = (sequences, heads, self.longest, self.longest)
        self.require([x.shape for x in mask] in ([], [full_mask]), "a full mask", operands)
        return TensorType((1, rows, heads, v.shape[3]), q.dtype)
