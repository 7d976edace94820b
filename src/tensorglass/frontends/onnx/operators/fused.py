"""Lowers the fused activations, norms, matmuls and convolutions that ONNX Runtime's optimizers write.

Each is taken apart again, since our own scheduler fuses the pieces. Its attentions have files of their own.
"""

from collections.abc import Sequence
from typing import Any

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.operators import indexing, matrices, norms, windows
from tensorglass.frontends.onnx.operators.activations import read_activations
from tensorglass.frontends.onnx.operators.checks import choose
from tensorglass.frontends.onnx.registry import LOWERINGS, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.norms import normalize_groups, normalized
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import LayerNorm, RmsNorm, Softmax
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType

# Operators that ONNX Runtime had before the standard did.
for _name in ("GatherND", "Pad", "Trilu"):
    lowers(f"com.microsoft.{_name}")(lambda g, *inputs, _name=_name, **rest: LOWERINGS[_name](g, *inputs, **rest))


@lowers("com.microsoft.ExpandDims")
def expand_dims(g: OnnxLowering, x: Node, axis: Node) -> Any:
    return LOWERINGS["Unsqueeze"](g, x, axis)


@lowers("com.microsoft.Range")
def range_with_default_step(g: OnnxLowering, start: Node, limit: Node, step: Node | None = None) -> Any:
    return LOWERINGS["Range"](g, *(g.reshape(x, ()) for x in (start, limit, step or g.full((), 1, start.dtype))))


@lowers("com.microsoft.UnfoldTensor")
def unfold(g: OnnxLowering, x: Node, *, size: int, dim: int = -1, step: int = 1) -> Node:
    """View the windows of `size` along the axis `dim`, as `torch.Tensor.unfold` does."""
    axis = axis_in(dim, x.rank)
    g.require_valid(x.shape[axis] - size, "the input is smaller than the window")
    shape = (*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    *index, tap = identity(shape)
    return g.view(x, shape, replaced(tuple(index), axis, index[axis] * step + tap))


@lowers("com.microsoft.CDist", widened=True)
def distances(g: OnnxLowering, a: Node, b: Node, *, metric: str = "sqeuclidean") -> Node:
    """Compute the distance from each row of `a` to each row of `b`. Subtracting first keeps small ones exact."""
    differences = g.apply(pw.SUBTRACT, g.reshape(a, (a.shape[0], 1, a.shape[1])), b)
    squares = g.reshape(g.reduce("sum", g.apply(pw.MULTIPLY, differences, differences), [2]), differences.shape[:2])
    return g.apply(pw.SQRT, squares) if choose("metric", metric, {"euclidean": True, "sqeuclidean": False}) else squares


def plus(g: OnnxLowering, x: Node, *terms: Node | None) -> Node:
    """Add each of the terms that is given to `x`, in order."""
    for term in filter(None, terms):
        x = g.apply(pw.ADD, x, term)
    return x


@lowers("com.microsoft.Gelu com.microsoft.BiasGelu", widened=True)
def bias_gelu(g: OnnxLowering, x: Node, bias: Node | None = None) -> Node:
    return g.apply(pw.GELU, plus(g, x, bias))


@lowers("com.microsoft.FastGelu", widened=True)
def fast_gelu(g: OnnxLowering, x: Node, bias: Node | None = None) -> Node:
    return g.apply(pw.GELU_TANH, plus(g, x, bias))


@lowers("com.microsoft.QuickGelu", widened=True)
def quick_gelu(g: OnnxLowering, x: Node, *, alpha: float = 1.702) -> Node:
    if alpha == 1:
        return g.apply(pw.SILU, x)
    return g.apply(pw.MULTIPLY, x, g.apply(pw.SIGMOID, g.apply(pw.MULTIPLY, x, alpha)))


@lowers("com.microsoft.BiasSplitGelu", widened=True)
def bias_split_gelu(g: OnnxLowering, x: Node, bias: Node) -> Node:
    """Multiply the first half of each row by the GELU of its second half."""
    biased = plus(g, x, bias)
    half = x.shape[-1] // 2
    g.require_equal(2 * half, x.shape[-1])
    return g.apply(pw.MULTIPLY, g.slice(biased, -1, 0, half), g.apply(pw.GELU, g.slice(biased, -1, half, half)))


@lowers("com.microsoft.BiasAdd", widened=True)
def bias_add(g: OnnxLowering, x: Node, bias: Node, skip: Node) -> Node:
    return plus(g, x, bias, skip)


@lowers("com.microsoft.BiasSoftmax", widened=True)
def bias_softmax(g: OnnxLowering, x: Node, bias: Node, *, is_inner_broadcast: int, axis: int = 1) -> Node:
    """Take the softmax over the axes from `axis` on, after adding a bias that repeats over inner or outer rows."""
    width = product(x.shape[axis_in(axis, x.rank) :])
    shape = (x.type.count // width, width)
    bias_rows = bias.type.count // width
    row, column = identity(shape)
    bias_row = row // (shape[0] // bias_rows) if is_inner_broadcast else row % bias_rows
    repeated = g.view(g.reshape(bias, (bias_rows, width)), shape, (bias_row, column))
    return g.reshape(g.add(Softmax(), plus(g, g.reshape(x, shape), repeated)), x.shape)


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    g: OnnxLowering,
    x: Node,
    skip: Node,
    gain: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    """Normalize `x + bias + skip`. Further results are its mean, its inverse standard deviation and that sum."""
    total = _widened_sum(g, x, bias, skip)
    result, *statistics = norms.layer_norm(g, total, gain, shift, epsilon=epsilon)
    return [g.cast(result, x.dtype), *statistics, g.cast(total, x.dtype)]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    g: OnnxLowering, x: Node, skip: Node, gain: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    """Lower the RMS form of `skip_layer_norm`, whose mean is zero."""
    total = _widened_sum(g, x, bias, skip)
    result = normalized(g, RmsNorm(epsilon), total, 1, gain)
    _, scale = norms.simplified_layer_norm(g, total, gain, epsilon=epsilon)
    return [g.cast(result, x.dtype), g.full(scale.shape, 0, scale.dtype), scale, g.cast(total, x.dtype)]


def _widened_sum(g: OnnxLowering, x: Node, *terms: Node | None) -> Node:
    dtype = x.dtype.arithmetic
    return plus(g, g.cast(x, dtype), *(term and g.cast(term, dtype) for term in terms))


@lowers("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    g: OnnxLowering,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    positions: Node,
    segments: Node | None,
    gain: Node,
    shift: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    """Normalize the sum of a token's embeddings. Further results are each row's count of real tokens, and that sum."""
    batch, length = ids.shape
    if position_ids:
        by_position = indexing.gather(g, positions, position_ids)
    else:
        g.require_valid(positions.shape[0] - length, "the sequence is longer than the table of positions")
        by_position = g.slice(positions, 0, 0, length)
    by_segment = indexing.gather(g, segments, segment_ids) if segments and segment_ids else None
    total = _widened_sum(g, indexing.gather(g, words, ids), by_position, by_segment)
    counts = g.full((batch,), 0, DType.I32)
    if mask:
        is_token = g.cast(g.apply(pw.EQUAL, g.conform(mask, ids.shape), 1), DType.I32)
        counts = g.reshape(g.reduce("sum", is_token, [1]), (batch,))
    result = normalized(g, LayerNorm(epsilon), total, 1, gain, shift)
    return [g.cast(result, words.dtype), counts, g.cast(total, words.dtype)]


@lowers("com.microsoft.GroupNorm com.microsoft.SkipGroupNorm", widened=True)
def group_norm(
    g: OnnxLowering,
    x: Node,
    gain: Node,
    shift: Node,
    skip: Node | None = None,
    bias: Node | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Node]:
    """Normalize groups of channels of `x + skip + bias`, with a SiLU if `activation`. The second result is that sum."""
    channel_axis = -1 if channels_last else 1
    if skip and skip.rank == 2:
        skip = g.reshape(skip, (skip.shape[0], *[1] * (x.rank - 2), skip.shape[1]))
    elif skip:
        skip = g.move_axis(skip, channel_axis, -1)
    total = g.move_axis(plus(g, g.move_axis(x, channel_axis, -1), skip, bias), -1, 1)
    result = normalize_groups(g, total, groups, gain, shift, g.full((), epsilon, x.dtype))
    return [g.move_axis(y, 1, channel_axis) for y in (g.apply(pw.SILU, result) if activation else result, total)]


@lowers("com.microsoft.FusedMatMul com.microsoft.TransposeMatMul", widened=True)
def fused_matmul(
    g: OnnxLowering,
    a: Node,
    b: Node,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    """Compute `alpha * a @ b`. An operand may have its rows on its first axis, and may then be transposed."""

    def arranged(x: Node, rows_are_first: int, is_transposed: int) -> Node:
        x = g.move_axis(x, 0, -2) if rows_are_first else x
        return g.move_axis(x, -1, -2) if is_transposed else x

    result = matrices.matmul(g, arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else g.apply(pw.MULTIPLY, result, alpha)


@lowers("com.microsoft.GemmFastGelu", widened=True)
def gemm_fast_gelu(g: OnnxLowering, x: Node, w: Node, bias: Node | None = None) -> Node:
    return fast_gelu(g, matrices.matmul(g, x, w), bias)


def _activated(g: OnnxLowering, x: Node, name: str, alphas: Sequence[float], betas: Sequence[float]) -> Node:
    if not name:
        return x
    (activation,) = read_activations([name], alphas, betas)
    return g.apply(pw.RELU if activation.name == "relu" else activation, x)  # Passes know the plain ReLU.


@lowers("com.microsoft.FusedGemm", widened=True)
def fused_gemm(
    g: OnnxLowering,
    *operands: Node,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **settings: Any,
) -> Node:
    """Lower a Gemm with an activation, whose second parameter is its beta or, for SELU, its gamma."""
    alphas = [] if activation_alpha is None else [activation_alpha]
    betas = [x for x in (activation_beta, activation_gamma) if x is not None]
    return _activated(g, matrices.gemm(g, *operands, **settings), activation, alphas, betas)


@lowers("com.microsoft.FusedConv", widened=True)
def fused_convolution(
    g: OnnxLowering,
    x: Node,
    w: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **settings: Any,
) -> Node:
    """Convolve, add the residual and apply the activation."""
    total = plus(g, windows.convolution(g, x, w, bias, **settings), residual)
    return _activated(g, total, activation, activation_params[:1], activation_params[1:])


@lowers("com.microsoft.NhwcConv com.microsoft.NhwcFusedConv", widened=True)
def channels_last_convolution(
    g: OnnxLowering, x: Node, w: Node, bias: Node | None = None, residual: Node | None = None, **settings: Any
) -> Node:
    """Lower a convolution whose images and weights all have their channels last."""
    residual = residual and g.move_axis(residual, -1, 1)
    result = fused_convolution(g, g.move_axis(x, -1, 1), g.move_axis(w, -1, 1), bias, residual, **settings)
    return g.move_axis(result, 1, -1)


@lowers("com.microsoft.CausalConvWithState", widened=True)
def causal_convolution(
    g: OnnxLowering,
    x: Node,
    w: Node,
    bias: Node | None = None,
    past: Node | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> list[Node]:
    """Convolve each channel over the `past` inputs and the new ones. The second result is the next call's past."""
    if ndim != 1 or x.rank != 3 or state_window:
        raise Unsupported("it has more than one spatial axis, or keeps several states")
    channel_axis = 2 if channels_last else 1
    x = g.move_axis(x, channel_axis, 1)
    reach = (w.shape[2] - 1) * dilation
    whole = g.concat([g.move_axis(past, channel_axis, 1), x], 2) if past else g.pad(x, 2, reach, 0)
    g.require_equal(whole.shape[2], reach + x.shape[2])
    result = windows.convolution(g, whole, w, bias, dilations=[dilation], group=g.specialize(w.shape[0]))
    if choose("activation", activation, {"none": False, "silu": True, "swish": True}):
        result = g.apply(pw.SILU, result)
    return [g.move_axis(y, 1, channel_axis) for y in (result, g.slice(whole, 2, x.shape[2], reach))]
