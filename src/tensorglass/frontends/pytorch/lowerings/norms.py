"""Softmax and the norms."""

from typing import Any

import numpy as np

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, at_least_1d, lowers
from tensorglass.frontends.pytorch.symbols import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import LayerNorm, Operator, RmsNorm, Softmax
from tensorglass.ir.sizes import Size, product


@lowers("softmax.int _softmax")
def softmax(g: Lowering, x: Node, dim: int, *_: Any) -> Node:
    x = at_least_1d(g, g.operand(x))
    if dim % x.rank == x.rank - 1:
        return g.reshape(g.add(Softmax(), x), g.result.shape)
    # Moving the axis to the end would put the lanes across memory. Spelled out, they stay on the last axis.
    powers = g.apply(pw.EXP, g.apply(pw.SUBTRACT, x, g.reduce("max", x, [dim % x.rank])))
    return g.apply(pw.DIVIDE, powers, g.reduce("sum", powers, [dim % x.rank]))


def _normalized(g: Lowering, op: Operator, x: Node, axes: int, gain: Node | None, bias: Node | None = None) -> Node:
    rows = g.reshape(g.operand(x), (*x.shape[:-axes], product(x.shape[-axes:])))
    result = g.reshape(g.add(op, rows), x.shape)
    result = result if gain is None else g.apply(pw.MULTIPLY, result, g.cast(gain, result.dtype))
    return result if bias is None else g.apply(pw.ADD, result, g.cast(bias, result.dtype))


@lowers("layer_norm")
def layer_norm(
    g: Lowering, x: Node, shape: list[Size], gain: Node | None, bias: Node | None, eps: float, *_: Any
) -> Node:
    return _normalized(g, LayerNorm(float(eps)), x, len(shape), gain, bias)


@lowers("native_layer_norm")
def layer_norm_with_statistics(g: Lowering, *arguments: Any) -> list[Node | None]:
    return [layer_norm(g, *arguments), None, None]


@lowers("rms_norm")
def rms_norm(g: Lowering, x: Node, shape: list[Size], gain: Node | None, eps: float | None) -> Node:
    eps = float(np.finfo(x.dtype.arithmetic.label).eps) if eps is None else eps
    return _normalized(g, RmsNorm(float(eps)), x, len(shape), gain)


def _per_channel(g: Lowering, x: Node, values: Node) -> Node:
    return g.reshape(g.cast(values, x.dtype), (*values.shape, *[1] * (x.rank - 2)))


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update")
def frozen_batch_norm(
    g: Lowering, x: Node, gain: Node | None, bias: Node | None, mean: Node, variance: Node, _: Any, eps: float
) -> list[Node | None]:
    """One scale and one shift for each channel, as in eager. They fold, and leave little for the epilogue to do."""
    x = g.operand(x)
    scale = g.apply(pw.RSQRT, g.apply(pw.ADD, _per_channel(g, x, variance), g.tensor(eps, x.dtype)))
    scale = scale if gain is None else g.apply(pw.MULTIPLY, scale, _per_channel(g, x, gain))
    shift = g.apply(pw.MULTIPLY, _per_channel(g, x, mean), scale)
    shift = g.apply(pw.SUBTRACT, 0 if bias is None else _per_channel(g, x, bias), shift)
    return [g.apply(pw.ADD, g.apply(pw.MULTIPLY, x, scale), shift), *[None] * (len(g.results) - 1)]


@lowers("batch_norm native_batch_norm _native_batch_norm_legit")
def batch_norm(
    g: Lowering, x: Node, gain: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> list[Node | None]:
    if not training:
        return frozen_batch_norm(g, x, gain, bias, mean, variance, None, eps)
    if mean is not None:
        raise Unsupported("it updates its statistics in place")
    by_channel = g.reshape(g.move_axis(g.operand(x), 0, 1), (1, x.shape[1], x.shape[0], *x.shape[2:]))
    result = g.reshape(_normalize_groups(g, by_channel, x.shape[1], gain, bias, eps), by_channel.shape[1:])
    return [g.move_axis(result, 0, 1), *[None] * (len(g.results) - 1)]


def _normalize_groups(g: Lowering, x: Node, groups: Size, gain: Node | None, bias: Node | None, eps: float) -> Node:
    batch, channels = x.shape[:2]

    def group_mean(values: Node) -> Node:
        """Over space first and then over the group, so that the long sums run across channels when those are last."""
        means = g.reshape(g.mean(values, range(2, x.rank)), (batch, groups, channels // groups))
        return _per_channel(g, x, g.reshape(g.broadcast(g.mean(means, [2]), means.shape), (batch, channels)))

    centred = g.apply(pw.SUBTRACT, x, group_mean(x))
    variance = group_mean(g.apply(pw.MULTIPLY, centred, centred))
    scale = g.apply(pw.RSQRT, g.apply(pw.ADD, variance, g.tensor(eps, x.dtype)))
    scale = scale if gain is None else g.apply(pw.MULTIPLY, scale, _per_channel(g, x, gain))
    result = g.apply(pw.MULTIPLY, centred, scale)
    return result if bias is None else g.apply(pw.ADD, result, _per_channel(g, x, bias))


@lowers("group_norm")
def group_norm(g: Lowering, x: Node, groups: Size, gain: Any, bias: Any, eps: float, *_: Any) -> Node:
    return _normalize_groups(g, g.operand(x), groups, gain, bias, eps)


@lowers("native_group_norm")
def group_norm_with_statistics(g: Lowering, x: Node, gain: Any, bias: Any, *sizes_and_eps: Any) -> list[Node | None]:
    groups, eps = sizes_and_eps[-2:]
    return [group_norm(g, x, groups, gain, bias, eps), None, None]


@lowers("instance_norm")
def instance_norm(
    g: Lowering, x: Node, gain: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float, *__: Any
) -> Node | list[Node | None]:
    if own and mean is None:
        return group_norm(g, x, x.shape[1], gain, bias, eps)
    return batch_norm(g, x, gain, bias, mean, variance, own, None, eps)
