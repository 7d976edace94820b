"""Computes a layer's convolution over a token's last few inputs at only the one position that the layer keeps.

The layer's code convolves all those positions, applies its activation, and then slices out the newest.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tensorglass.ir.builder import GraphBuilder, replaced, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import Concat, ViewOp
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import typical


def _depthwise_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Compute a depthwise `conv1d`, whose parameters these are, as a sum of products. Give None for any other."""
    stride, padding, dilation = (x[0] if isinstance(x, tuple | list) else x for x in (stride, padding, dilation))
    if stride != 1 or isinstance(padding, str) or not groups == input.shape[1] == weight.shape[0]:
        return None
    padded = torch.nn.functional.pad(input, (padding, padding))
    length = padded.shape[2] - dilation * (weight.shape[2] - 1)
    products = [padded.narrow(2, tap * dilation, length) * weight[:, :, tap] for tap in range(weight.shape[2])]
    total = functools.reduce(torch.add, products)
    return total if bias is None else total + bias[:, None]


class ShortConvolutions(TorchFunctionMode):
    """A mode that writes out a depthwise convolution over a few positions, so that only the one in use is computed."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _depthwise_convolution(*args, **kwargs) if function is torch.conv1d else None
        return function(*args, **kwargs) if result is None else result


def drop_unused_positions(graph: Graph) -> Graph:
    """Where only one position of a pointwise result's last axis is ever read, compute only that position."""
    users = graph.users()
    columns: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        base = node.base
        if not (isinstance(op, ViewOp) and isinstance(base.op, Elementwise) and base.rank and base.shape[-1] != 1):
            return None
        position = op.index[-1]
        is_only_read = all(isinstance(x.op, ViewOp) and x.op.index[-1] == position for x in users[base])
        if not (isinstance(position, int) and is_only_read):
            return None
        if base not in columns:
            shape = base.shape[:-1]
            columns[base] = _view_at_source(g, inputs[0], shape, (*identity(shape), position), {})
        return g.view(columns[base], op.shape, op.index[:-1])

    return rewrite(graph, rule)


def _view_at_source(g: GraphBuilder, x: Node, shape: Shape, index: Index, done: dict[tuple[Node, Index], Node]) -> Node:
    """Build the view `x[index]`, moved back past pointwise operators and padding for as long as it drops elements."""
    op = x.op
    if (x, index) in done:
        return done[x, index]
    drops_elements = any(isinstance(at, int) and extent != 1 for at, extent in zip(index, x.shape, strict=True))
    if isinstance(op, ViewOp):
        result = _view_at_source(g, x.base, shape, op.source_index(index), done)
    elif isinstance(op, Elementwise) and drops_elements:
        operands = [_view_at_source(g, operand, shape, index, done) for operand in x.inputs]
        g.sources = x.sources
        result = g.add(op, *operands)
    elif isinstance(op, Concat) and isinstance(index[op.axis], int) and isinstance(x.shape[op.axis], int):
        position = typical(index[op.axis])
        for piece in x.inputs:
            if position < typical(piece.shape[op.axis]):
                break
            position -= typical(piece.shape[op.axis])
        result = _view_at_source(g, piece, shape, replaced(index, op.axis, position), done)
    else:
        result = g.view(x, shape, index)
    done[x, index] = result
    return result
