"""Fused attention in the style of FlashAttention: an online softmax over blocks of keys, with no full score matrix.

The scores S, their exponentials P and the output O are held transposed, with one query in each lane. The softmax then
needs no horizontal reduction. "Row max" and "row sum" keep their usual meaning, of one value for each query.
"""

from tensorglass.backends.cpu.kernels.attention.batches import emit_attention
from tensorglass.backends.cpu.kernels.attention.spans import emit_span_attention

__all__ = ["emit_attention", "emit_span_attention"]
