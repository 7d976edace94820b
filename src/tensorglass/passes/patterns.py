"""Finds the attention, norms, GELUs and matmul biases that an exporter has decomposed, and puts them together again."""

import math
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.encodings import is_decoder
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.indexing import flatten, identity
from tensorglass.ir.operators import LayerNorm, MatMul, NanPolicy, Reduce, RmsNorm, ViewOp, Weight
from tensorglass.ir.sizes import axes_in, product
from tensorglass.ir.types import DType
from tensorglass.passes.attention import AttentionMatcher
from tensorglass.passes.matching import ConstantValue, either_way, operands_of, same_view

# Constants such as the square root of 2 are matched to within a few float32 rounding errors.
_TOLERANCE = 3e-7


def recognise_patterns(graph: Graph, constant_value: ConstantValue) -> Graph:
    """Replace each decomposed attention, layer norm, RMS norm, GELU or matmul-plus-bias with a single operator.

    For example, `x * (1 + erf(x / sqrt(2))) / 2` becomes `GELU(x)`. This is not for a model whose author wrote a norm
    or a GELU out on purpose, since fusion makes one kernel of that anyway, with the author's own rounding.
    The named values inside a pattern stay in the graph, unused, so that the debugger can recompute them.
    """
    matcher = _ExportMatcher(graph, constant_value)
    result = rewrite(graph, matcher.rule)
    if not matcher.has_matched:
        return graph
    # A constant that only a pattern read, such as GELU's half, is no longer one of the engine's weights.
    absorbed = _weights_in_use(graph) - _weights_in_use(result)
    weights = {name: alias for name, alias in result.weights.items() if name not in absorbed}
    result = replace(result, weights=weights)
    return replace(result, nodes=result.needed_by([*_roots(result), *result.weight_nodes()]))


def _roots(graph: Graph) -> list[Node]:
    """List the nodes that must stay in the graph: its inputs, update targets, results and named values."""
    return [*graph.inputs, *graph.updates, *graph.results(), *(alias.node for alias in graph.names.values())]


def _weights_in_use(graph: Graph) -> set[str]:
    return {node.op.name for node in graph.needed_by(_roots(graph)) if isinstance(node.op, Weight)}


def _per_row(x: Node) -> Node | None:
    """If `x` broadcasts one value along each of its rows, return the node that holds those values in row order."""
    if not isinstance(x.op, ViewOp):
        return x if x.shape[-1:] == (1,) else None
    in_order = flatten(x.op.index, x.base.shape) == flatten(identity(x.shape)[:-1], x.shape[:-1])
    return x.base if in_order and x.base.type.count == product(x.shape[:-1]) else None


def _same_or_recomputed(x: Node, y: Node) -> bool:
    """Tell whether two nodes are the same value, or the same subtraction done twice.

    Some exporters subtract the mean twice, once for the variance and once for the result.
    """
    return same_view(x, y) or (x.op == y.op == pw.SUBTRACT and all(map(same_view, x.inputs, y.inputs)))


class _ExportMatcher(AttentionMatcher):
    """Matches each operator in the forms that exporters give it."""

    max_masks = 2  # A bias for relative positions, and the padding.

    def replacement(self, g: GraphBuilder, node: Node) -> Node | None:
        if node.dtype is DType.F32 and node.op in (pw.MULTIPLY, pw.DIVIDE):
            return self._norm(g, node) or self._gelu(g, node)
        if node.op == pw.ADD:
            return self._matmul_with_bias(g, node)
        return super().replacement(g, node)

    def scaled_operand(self, g: GraphBuilder, x: Node) -> tuple[float, Node]:
        """Take a constant factor off `x`, looking through a view. Exporters share the scale out between q and k."""
        scale, unscaled = self.split_scale(x.base)
        return scale, g.add(Alias.of(x).view, self.new[unscaled])

    def softmax_behind(self, probabilities: Node) -> tuple[Node, NanPolicy]:
        """Look through `where(p != p, 0, p)`, with which exporters give zeros to a query that sees no key."""
        if isinstance(probabilities.op, pw.Where) and self.constant_value(probabilities.inputs[1]) == 0:
            is_nan, _, softmax = probabilities.inputs
            if operands_of(is_nan, pw.NOT_EQUAL) == (softmax, softmax) and self.is_internal(softmax, uses=2):
                return softmax, "zero"
        return super().softmax_behind(probabilities)

    def _is_power(self, y: Node, coefficient: float, x: Node, power: int) -> bool:
        """Tell whether `y` is `coefficient * x**power`, written as multiplications."""
        value, factors = self.factors(y, stop=x)
        is_power = len(factors) == power and all(same_view(factor, x) for factor in factors)
        return is_power and math.isclose(value, coefficient, rel_tol=_TOLERANCE)

    def _gelu(self, g: GraphBuilder, node: Node) -> Node | None:
        """Replace `x * (1 + erf(x / sqrt(2))) / 2` or its tanh approximation with GELU, whatever the factors' order."""
        for depth in (1, 2):
            coefficient, factors = self.factors(node, depth)
            if coefficient != 0.5 or len(factors) != 2:
                continue
            for x, gate in (factors, factors[::-1]):
                for one, curve in either_way(gate, pw.ADD):
                    if self.constant_value(one) == 1 and (formula := self._gelu_formula(curve, x)):
                        return g.add(formula, self.new[x])
        return None

    def _gelu_formula(self, curve: Node, x: Node) -> pw.Formula | None:
        """Return `GELU` if `curve` is the erf term in the GELU of `x`, or `GELU_TANH` if it is the tanh term."""
        if curve.op == pw.FUNCTIONS["erf"]:
            return pw.GELU if self._is_power(curve.inputs[0], math.sqrt(0.5), x, 1) else None
        if curve.op != pw.FUNCTIONS["tanh"]:
            return None
        scale, polynomial = self.split_scale(curve.inputs[0])
        if not math.isclose(scale, math.sqrt(2 / math.pi), rel_tol=_TOLERANCE):
            return None
        for linear, cubic in either_way(polynomial, pw.ADD):
            if same_view(linear, x) and self._is_power(cubic, 0.044715, x, 3):
                return pw.GELU_TANH
        return None

    def _mean_of(self, x: Node) -> Node | None:
        """Return `y` if `x` is the mean of `y` along its last axis, written as a sum and a division."""
        division = operands_of(_per_row(x), pw.DIVIDE)
        if not division:
            return None
        total, count = division
        row_sums = _per_row(total)
        if row_sums is None or row_sums.op != Reduce("sum"):
            return None
        (y,) = row_sums.inputs
        return y if self.constant_value(count) == y.shape[-1] else None

    def _norm(self, g: GraphBuilder, node: Node) -> Node | None:
        """Replace `x / sqrt(mean(x * x) + eps)` with `RmsNorm`, or with `LayerNorm` if `x` is `y - mean(y)`."""
        for x, divisor in self._row_divisions(node):
            eps = self._rms_epsilon(divisor, x)
            if eps is None:
                continue
            if x.op == pw.SUBTRACT:
                uncentred, mean = x.inputs
                averaged = self._mean_of(mean)
                if averaged and same_view(averaged, uncentred):
                    return g.add(LayerNorm(eps), self.new[uncentred])
            return g.add(RmsNorm(eps), self.new[x])
        return None

    def _row_divisions(self, node: Node) -> list[tuple[Node, Node | None]]:
        """List each `x, d` for which `node` is `x / d` or `x * (1 / d)`. `d` is None unless it is one value a row."""
        if node.op == pw.DIVIDE:
            return [(node.inputs[0], _per_row(node.inputs[1]))]
        divisions = []
        for x, factor in either_way(node, pw.MULTIPLY):
            reciprocal = operands_of(_per_row(factor), pw.DIVIDE)
            if reciprocal and self.constant_value(reciprocal[0]) == 1:
                divisions.append((x, _per_row(reciprocal[1])))
        return divisions

    def _rms_epsilon(self, root: Node | None, x: Node) -> float | None:
        """Return `eps` if `root` is `sqrt(mean(x * x) + eps)` for a constant `eps`."""
        if root is None or root.op != pw.SQRT:
            return None
        for mean_square, addend in either_way(root.inputs[0], pw.ADD):
            factors = operands_of(self._mean_of(mean_square), pw.MULTIPLY)
            eps = self.constant_value(addend)
            if eps is not None and factors and all(_same_or_recomputed(y, x) for y in factors):
                return eps
        return None

    def _matmul_with_bias(self, g: GraphBuilder, node: Node) -> Node | None:
        """Replace `a @ b + bias` with one `MatMul`, if the bias is a weight that varies only from column to column."""
        for matmul, bias in either_way(node, pw.ADD):
            can_take_bias = isinstance(matmul.op, MatMul) and len(matmul.inputs) == 2 and matmul.inputs[1].rank == 2
            stored = bias.base.inputs[0].base if is_decoder(bias.base) else bias.base
            if not can_take_bias or not self.is_internal(matmul) or not isinstance(stored.op, Weight):
                continue
            if axes_in(*Alias.of(bias).view.index) <= axes_in(identity(node.shape)[-1]):
                g.sources = merged_sources([matmul, node])
                columns = node.shape[-1:]
                first_row = (0,) * (node.rank - 1) + identity(columns)
                row = g.view(self.new[bias], columns, first_row)
                return g.add(MatMul(), *(self.new[x] for x in matmul.inputs), row)
        return None
