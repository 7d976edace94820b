"""Softmax and the norms."""

from typing import Any

import numpy as np

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported, at_least_1d
from tensorglass.frontends.shared.norms import normalize_groups, normalized, softmax_along, with_statistics
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import LayerNorm, RmsNorm
from tensorglass.ir.sizes import Size


def _first_result_only(g: Lowering, result: Node) -> list[Node | None]:
    """List `result`, and then None for each of the operator's other results, which are statistics for gradients."""
    return [result, *[None] * (len(g.results) - 1)]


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
def native_layer_norm(g: Lowering, *arguments: Any) -> list[Node | None]:
    return [layer_norm(g, *arguments), None, None]


@lowers("rms_norm")
def rms_norm(g: Lowering, x: Node, shape: list[Size], gain: Node | None, eps: float | None) -> Node:
    if eps is None:
        eps = float(np.finfo(x.dtype.arithmetic.label).eps)
    return normalized(g, RmsNorm(float(eps)), g.operand(x), len(shape), gain)


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update")
def frozen_batch_norm(
    g: Lowering, x: Node, gain: Node | None, bias: Node | None, mean: Node, variance: Node, _: Any, eps: float
) -> list[Node | None]:
    """Lower batch norm for inference, which normalizes with the running mean and variance."""
    x = g.operand(x)
    return _first_result_only(g, with_statistics(g, x, gain, bias, mean, variance, g.tensor(eps, x.dtype)))


@lowers("batch_norm native_batch_norm _native_batch_norm_legit")
def batch_norm(
    g: Lowering, x: Node, gain: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> list[Node | None]:
    """Lower batch norm in either mode. Raises `Unsupported` if it would update its running statistics."""
    if not training:
        return frozen_batch_norm(g, x, gain, bias, mean, variance, None, eps)
    if mean is not None:
        raise Unsupported("it updates its statistics in place")
    # With the batch's own statistics, this is a group norm of one sample that has a group for each channel.
    by_channel = g.reshape(g.move_axis(g.operand(x), 0, 1), (1, x.shape[1], x.shape[0], *x.shape[2:]))
    result = normalize_groups(g, by_channel, x.shape[1], gain, bias, g.factor(eps))
    result = g.reshape(result, by_channel.shape[1:])
    return _first_result_only(g, g.move_axis(result, 0, 1))


@lowers("group_norm")
def group_norm(g: Lowering, x: Node, groups: Size, gain: Any, bias: Any, eps: float, *_: Any) -> Node:
    return normalize_groups(g, g.operand(x), groups, gain, bias, g.factor(eps))


@lowers("native_group_norm")
def native_group_norm(g: Lowering, x: Node, gain: Any, bias: Any, *sizes_and_eps: Any) -> list[Node | None]:
    groups, eps = sizes_and_eps[-2:]
    return [group_norm(g, x, groups, gain, bias, eps), None, None]


@lowers("instance_norm")
def instance_norm(
    g: Lowering,
    x: Node,
    gain: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    use_input_stats: bool,
    _: Any,
    eps: float,
    *__: Any,
) -> Node | list[Node | None]:
    """Lower instance norm as a group norm with a group for each channel, or as batch norm if it has running stats."""
    if use_input_stats and mean is None:
        return group_norm(g, x, x.shape[1], gain, bias, eps)
    return batch_norm(g, x, gain, bias, mean, variance, use_input_stats, None, eps)
