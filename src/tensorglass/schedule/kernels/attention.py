"""Attention kernels, over dense, ragged and paged keys."""

from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.operators import NanPolicy
from tensorglass.ir.sizes import Axis
from tensorglass.ir.spans import SpanQueries
from tensorglass.schedule.kernels.access import Access


@dataclass(frozen=True)
class AttentionKernel:
    """Fused scaled dot-product attention: `out = softmax(scale * q @ k.T + mask) @ v` for each batch and head."""

    kind: ClassVar[str] = "attention"
    batch: Axis
    head: Axis
    query: Axis
    key: Axis
    feature: Axis  # The head dimension of `q` and `k`.
    value_feature: Axis  # The head dimension of `v` and `out`.
    q: Access
    k: Access
    v: Access
    mask: Access | None
    out: Access
    scale: float
    # Whether query `i` sees only the keys up to `i`.
    causal: bool
    # What a query gets when its softmax is not a number, as when all of its keys are masked.
    undefined: NanPolicy


@dataclass(frozen=True)
class SpanAttentionKernel(AttentionKernel):
    """Attention within each sequence of a ragged batch, as `ir/spans.py` describes it.

    `batch` runs over the sequences. `query` and `key` count from a sequence's first token, up to the longest length.
    """

    kind: ClassVar[str] = "spanattention"
    first_token: Axis  # Of the current sequence, among all the batch's tokens.
    firsts: Access
    lasts: Access
    queries: SpanQueries


@dataclass(frozen=True)
class PagedAttentionKernel:
    """Causal attention of a flat batch of tokens over a paged KV cache, in the layout of `ir/paging.py`."""

    kind: ClassVar[str] = "pagedattention"
    token: Axis
    head: Axis
    feature: Axis  # The head dimension of `q` and `keys`.
    value_feature: Axis  # The head dimension of `values` and the result.
    page: Axis  # Over the KV cache's pages.
    kv_head: Axis  # Over the KV heads, each of which serves neighbouring query heads.
    slot: Axis  # Over the tokens within a page.
    entry: Axis  # Over the page table.
    q: Access
    keys: Access
    values: Access
    # Each token's position in its sequence.
    positions: Access
    # For each token, the entry of `table` at which its sequence's pages start.
    starts: Access
    table: Access
    # A scalar that is added to a table entry to give this layer's page number.
    layer: Access
    scale: float = field(kw_only=True)
    # The size of the sliding window, or None if a token attends to all of its sequence so far.
    window: int | None = field(kw_only=True)
    softcap: float | None = field(kw_only=True)
    sinks: Access | None = field(kw_only=True)
    slopes: Access | None = field(kw_only=True)
    # The table of biases by distance, and the axis over a head's entries in it.
    biases: Access | None = field(kw_only=True)
    bias_entry: Axis | None = field(kw_only=True)
    # The result of `PartialAttention`, which the kernel merges, or None if the kernel computes that result.
    partials: Access | None = field(kw_only=True)
