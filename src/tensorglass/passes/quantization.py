"""Keeps a quantized model in integers, where its file writes each operator in floats between conversions (QDQ)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.encodings import decoded, encoding_of, is_zero, stored_parts, varying_axes, without_broadcast
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Concat, Full, MatMul, Reduce, ViewOp, Weight
from tensorglass.ir.quantization import BYTES, Dequantize, IntegerConvolution, Quantize
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.memory.index_maps import read_view
from tensorglass.passes.constants import constant_nodes

I32 = DType.I32
# With a larger K, sums of products of up to 255 * 255 might not fit the int32 accumulators.
MAX_K = (1 << 31) // 255**2


def fuse_quantization(graph: Graph, weights: Mapping[str, NDArray[Any]]) -> Graph:
    """Compute on the integers what a model computes on their dequantized values.

    - A convolution or a linear layer of dequantized 8-bit operands becomes an `IntegerConvolution`, dequantized.
    - Views, gathers and maxima move ahead of `Dequantize`, and a `Quantize` that undoes it is dropped.
    - The `Quantize` of int32 sums, or of a sum of dequantized tensors, divides their scales instead (requantization).

    The file's own nodes stay in the graph, unused, so that the debugger can recompute their values.
    """
    if not any(isinstance(node.op, Dequantize) for node in graph.nodes):
        return graph
    result = rewrite(graph, _IntegerRewriter(graph, weights).rule)
    named = [alias.node for alias in result.names.values()]
    roots = [*result.inputs, *result.updates, *result.results(), *result.weight_nodes(), *named]
    return replace(result, nodes=result.needed_by(roots))


def _is_per_tensor(x: Node) -> bool:
    """Tell whether `x` is a `Quantize` or a `Dequantize` with a single scale and a single zero point."""
    return isinstance(x.op, Quantize | Dequantize) and not any(map(varying_axes, x.inputs[1:]))


def _first(g: GraphBuilder, x: Node) -> Node:
    return g.view(x, (), (0,) * x.rank)


def _dequantized(g: GraphBuilder, q: Node, scale: Node, zero: Node | None = None) -> Node:
    return g.apply(Dequantize(), q, scale, zero or g.full((), 0, q.dtype))


def _combined(g: GraphBuilder, op: pw.Formula, x: Node, y: Node) -> Node:
    """Apply `op` to two scales, once for each distinct pair of their elements."""
    return g.apply(op, without_broadcast(g, x), without_broadcast(g, y))


class _IntegerRewriter:
    """The rewrite rule of `fuse_quantization`. Its methods take nodes of the new graph."""

    def __init__(self, graph: Graph, weights: Mapping[str, NDArray[Any]]) -> None:
        self.weights = weights
        self.constants = constant_nodes(graph)

    def rule(self, g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if 0 in node.shape or node in self.constants:
            return None
        if isinstance(op, Convolution):
            return self._convolution(g, op, *inputs)
        if isinstance(op, MatMul):
            a, b, *bias = inputs
            result = self._matmul(g, node, a, b)
            return g.apply(pw.ADD, result, *bias) if result and bias else result
        if isinstance(op, ViewOp) and _is_per_tensor(x := inputs[0]) and isinstance(x.op, Dequantize):
            return decoded(g, x, lambda part: g.add(op, part)) if x.inputs[0].dtype is not I32 else None
        if op in (pw.MAXIMUM, pw.MINIMUM, Reduce("max"), Reduce("min")):
            return self._selection(g, node, inputs)
        if op == pw.ADD:
            return self._with_bias(g, *inputs)
        if isinstance(op, Quantize) and _is_per_tensor(node):
            return self._quantized(g, inputs[0], _first(g, inputs[1]), _first(g, inputs[2]))
        return None

    def _array(self, x: Node) -> NDArray[Any] | None:
        """Compute the elements of a scale or a zero point, without its broadcast axes, if they are constant."""
        if isinstance(x.op, Full):
            return np.array(x.op.value, x.dtype.numpy)
        base = x.base
        if isinstance(base.op, Weight):
            array = self.weights[base.op.name]
        elif base.op == pw.MULTIPLY:
            left, right = map(self._array, base.inputs)
            if left is None or right is None:
                return None
            array = np.broadcast_to(left * right, [*map(typical, base.shape)])
        else:
            return None
        view = Alias.of(without_broadcast(GraphBuilder(), x)).view
        if not all(isinstance(extent, int) for extent in (*view.shape, *base.shape)):
            return None
        return read_view(np.ascontiguousarray(array).reshape(-1).view(np.uint8), base.type, view, {})

    def _are_equal(self, x: Node, y: Node) -> bool:
        left = self._array(x)
        right = self._array(y)
        return left is not None and right is not None and x.dtype is y.dtype and bool((left == right).all())

    def _keeps_order(self, x: Node) -> bool:
        """Tell whether `x` is dequantized by one positive, finite scale, so that it is ordered as its integers are."""
        if not isinstance(x.op, Dequantize) or not _is_per_tensor(x) or x.inputs[0].dtype is I32:
            return False
        scale = self._array(x.inputs[1])
        return scale is not None and 0 < scale.item() < math.inf

    def _convolution(self, g: GraphBuilder, op: Convolution, x: Node, w: Node) -> Node | None:
        left = encoding_of(x)
        right = encoding_of(w)
        if not (left and right and left.dtype in BYTES and right.dtype in BYTES):
            return None
        if left.axes or not right.axes <= {0, w.rank - 1} or typical(product(w.shape[1:-1])) > MAX_K:
            return None
        x, x_scale, x_zero = stored_parts(g, x)
        w, w_scale, w_zero = stored_parts(g, w)

        def per_channel(values: Node) -> Node:
            shape = (w.shape[0], w.shape[-1])
            group, column = identity(shape)
            return g.reshape(g.view(values, shape, (group, *[0] * (w.rank - 2), column)), (product(shape),))

        sums = g.add(IntegerConvolution(op.windows), x, w, _first(g, x_zero), per_channel(w_zero))
        return _dequantized(g, sums, _combined(g, pw.MULTIPLY, _first(g, x_scale), per_channel(w_scale)))

    def _matmul(self, g: GraphBuilder, node: Node, a: Node, b: Node) -> Node | None:
        """Rewrite a matmul by a weight, on either side. One of two activations would pack an operand on each call."""
        if node.inputs[1] in self.constants:
            return self._linear(g, a, b)
        if node.inputs[0] in self.constants and a.rank == b.rank:
            transposed = self._linear(g, g.move_axis(b, -1, -2), g.move_axis(a, -1, -2))
            return transposed and g.move_axis(transposed, -1, -2)
        return None

    def _linear(self, g: GraphBuilder, a: Node, w: Node) -> Node | None:
        """Rewrite `a @ w` as a convolution with no windows, whose groups are the batches of `w`."""
        groups = product(w.shape[:-2])
        rows = product(a.shape[w.rank - 2 : -1])
        k, columns = w.shape[-2:]
        x = g.reshape(g.move_axis(g.reshape(a, (groups, rows, k)), 0, 1), (rows, groups * k))
        result = self._convolution(g, Convolution(()), x, g.reshape(w, (groups, k, columns)))
        if result is None:
            return None
        if groups == 1:
            return decoded(g, result, lambda part: g.reshape(part, (*a.shape[:-1], columns)))
        return g.reshape(g.move_axis(g.reshape(result, (rows, groups, columns)), 0, 1), (*a.shape[:-1], columns))

    def _with_bias(self, g: GraphBuilder, x: Node, y: Node) -> Node | None:
        """Add two dequantized int32 tensors as integers, if they have the same scales, as sums and their bias do."""
        if any((encoding := encoding_of(z)) is None or encoding.dtype is not I32 for z in (x, y)):
            return None
        left, scale, left_zero = stored_parts(g, x)
        right, other_scale, right_zero = stored_parts(g, y)
        if is_zero(left_zero) and is_zero(right_zero) and self._are_equal(scale, other_scale):
            return _dequantized(g, g.apply(pw.ADD, left, right), scale)
        return None

    def _selection(self, g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        """Take a maximum or a minimum of the integers, if all its operands are dequantized alike."""
        if not all(map(self._keeps_order, inputs)):
            return None
        _, scale, zero = inputs[0].inputs
        if not all(self._are_equal(x.inputs[1], scale) and self._are_equal(x.inputs[2], zero) for x in inputs):
            return None
        selected = g.add(node.op, *(x.inputs[0] for x in inputs))
        return _dequantized(g, selected, _first(g, scale), _first(g, zero))

    def _quantized(self, g: GraphBuilder, x: Node, scale: Node, zero: Node) -> Node:
        """Quantize `x` with a scalar `scale` and `zero`, as near to the integers that it came from as possible."""
        if self._keeps_order(x) and self._are_equal(x.inputs[1], scale) and self._are_equal(x.inputs[2], zero):
            return x.inputs[0]
        if isinstance(x.op, Concat):
            return g.add(x.op, *(self._quantized(g, piece, scale, zero) for piece in x.inputs))
        if isinstance(x.op, ViewOp) and x.type.count == x.base.type.count and _is_requantized(x.base):
            return g.add(x.op, self._quantized(g, x.base, scale, zero))
        if _is_requantized(x):
            return g.apply(Quantize(), _divided(g, x, scale), g.full((), 1, DType.F32), zero)
        return g.apply(Quantize(), x, scale, zero)


def _is_requantized(x: Node, is_addend: bool = False) -> bool:
    """Tell whether `x` is dequantized int32 sums, or the sum of two dequantized tensors."""
    if x.op == pw.ADD and not is_addend:
        return all(_is_requantized(addend.base, is_addend=True) for addend in x.inputs)
    return isinstance(x.op, Dequantize) and (is_addend or x.inputs[0].dtype is I32)


def _divided(g: GraphBuilder, x: Node, divisor: Node) -> Node:
    """Divide an `x` for which `_is_requantized` holds, by dividing its scales."""
    if not isinstance(x.op, Dequantize):
        return g.add(x.op, *(_divided(g, operand, divisor) for operand in x.inputs))
    q, scale, zero = x.inputs
    return _dequantized(g, q, _combined(g, pw.DIVIDE, scale, divisor), zero)
