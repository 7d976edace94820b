"""Softmax and the norms."""

from typing import Any

import numpy as np

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported, at_least_1d
from tensorglass.frontends.shared.norms import normalize_groups, normalized, softmax_along, with_statistics
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import LayerNorm, RmsNorm
from tensorglass.ir.sizes import Size


@lowers("softmax.int _softmax")
def softmax(g: Lowering, x: Node, dim: int, *_: Any) -> Node:
    x = at_least_1d(g, g.operand(x))
    return g.reshape(softmax_along(g, x, dim % x.rank), g.result.shape)


@lowers("layer_norm")
def layer_norm(
    g: Lowering, x: Node, shape: list[Size], gain: Node | None, bias: Node | None, eps: float, *_: Any
) -> Node:
    return normalized(g, LayerNorm(float(eps)), g.operand(x), len(shape), gain, bias)


@lowers("native_layer_norm")
def layer_norm_with_statistics(g: Lowering, *arguments: Any) -> list[Node | None]:
    return [layer_norm(g, *arguments), None, None]


@lowers("rms_norm")
def rms_norm(g: Lowering, x: Node, shape: list[Size], gain: Node | None, eps: float | None) -> Node:
    eps = float(np.finfo(x.dtype.arithmetic.label).eps) if eps is None else eps
    return normalized(g, RmsNorm(float(eps)), g.operand(x), len(shape), gain)


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update")
def frozen_batch_norm(
    g: Lowering, x: Node, gain: Node | None, bias: Node | None, mean: Node, variance: Node, _: Any, eps: float
) -> list[Node | None]:
    x = g.operand(x)
    return [with_statistics(g, x, gain, bias, mean, variance, g.tensor(eps, x.dtype)), *[None] * (len(g.results) - 1)]


@lowers("batch_norm native_batch_norm _native_batch_norm_legit")
def batch_norm(
    g: Lowering, x: Node, gain: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> list[Node | None]:
    if not training:
        return frozen_batch_norm(g, x, gain, bias, mean, variance, None, eps)
    if mean is not None:
        raise Unsupported("it updates its statistics in place")
    by_channel = g.reshape(g.move_axis(g.operand(x), 0, 1), (1, x.shape[1], x.shape[0], *x.shape[2:]))
    result = g.reshape(normalize_groups(g, by_channel, x.shape[1], gain, bias, g.factor(eps)), by_channel.shape[1:])
    return [g.move_axis(result, 0, 1), *[None] * (len(g.results) - 1)]


@lowers("group_norm")
def group_norm(g: Lowering, x: Node, groups: Size, gain: Any, bias: Any, eps: float, *_: Any) -> Node:
    return normalize_groups(g, g.operand(x), groups, gain, bias, g.factor(eps))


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
