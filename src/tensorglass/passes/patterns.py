"""Finds attention, norms, GELU and biases that a model or its exporter spelled out.

Axes and permutations are index maps in our graph, so a pattern either reads exactly the right elements or fails.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.indexing import flatten, identity
from tensorglass.ir.operators import (
    Attention,
    Full,
    LayerNorm,
    MatMul,
    Operator,
    Reduce,
    RmsNorm,
    Softmax,
    Undefined,
    ViewOp,
    Weight,
)
from tensorglass.ir.sizes import axes_in, product
from tensorglass.ir.types import DType

# Gives the one value that all of a node's elements always have, or None.
ConstantValue = Callable[[Node], float | None]

# Constants such as the root of 2 are matched to float32's rounding, taken a few times.
_ROUNDING = 3e-7


def literal_value(node: Node) -> float | None:
    """Give the value of a node that is one number everywhere."""
    return node.op.value if isinstance(node.op, Full) else None


def recognise_patterns(graph: Graph, constant_value: ConstantValue, attention_only: bool) -> Graph:
    """Replace each pattern with one operator.

    `attention_only` is for a model whose author wrote a norm or a GELU out on purpose. Fusion makes one kernel of
    that anyway, with the author's own roundings, but only the `Attention` operator avoids storing the scores.
    The named values inside a pattern stay in the graph, unused, so that the debugger can recompute them.
    """
    matcher = _Matcher(graph, constant_value, attention_only)
    result = rewrite(graph, matcher.rule)
    if not matcher.has_matched:
        return graph
    # A constant that only a pattern read, such as GELU's half, is no longer one of the engine's weights.
    absorbed = _weights_in_use(graph) - _weights_in_use(result)
    result = replace(result, weights={name: at for name, at in result.weights.items() if name not in absorbed})
    return replace(result, nodes=result.needed_by([*_roots(result), *result.weight_nodes()]))


def _roots(graph: Graph) -> list[Node]:
    return [*graph.inputs, *graph.updates, *graph.results(), *(at.node for at in graph.names.values())]


def _weights_in_use(graph: Graph) -> set[str]:
    return {node.op.name for node in graph.needed_by(_roots(graph)) if isinstance(node.op, Weight)}


def _same(x: Node, y: Node) -> bool:
    return Alias.of(x) == Alias.of(y)


def _unshaped(x: Node) -> Node:
    """What `x` is a reshape of, with its rows intact."""
    intact = isinstance(x.op, ViewOp) and x.op.keeps_order(x.base.type) and x.shape[-1:] == x.base.shape[-1:]
    return x.base if intact else x


def _per_row(x: Node) -> Node | None:
    """The node that has one element for each row of `x`, in order, if each row of `x` just repeats its element."""
    if not isinstance(x.op, ViewOp):
        return x if x.shape[-1:] == (1,) else None
    in_order = flatten(x.op.index, x.base.shape) == flatten(identity(x.shape)[:-1], x.shape[:-1])
    return x.base if in_order and x.base.type.count == product(x.shape[:-1]) else None


def _operands(x: Node | None, op: Operator) -> tuple[Node, ...]:
    return x.inputs if x is not None and x.op == op else ()


def _either_way(x: Node | None, op: Operator) -> list[tuple[Node, ...]]:
    return [pair, pair[::-1]] if (pair := _operands(x, op)) else []


class _Matcher:
    """Patterns are matched in the old graph. `new` gives each old node's place in the one that is being built."""

    def __init__(self, graph: Graph, number: ConstantValue, attention_only: bool) -> None:
        self.attention_only = attention_only
        self.number = number
        self.has_matched = False
        self.new: dict[Node, Node] = {}
        live = graph.needed_by(graph.results())
        self.users: dict[Node, set[Node]] = {node: set() for node in graph.nodes}
        for node in (node for node in live if not isinstance(node.op, ViewOp)):
            for operand in node.inputs:
                self.users[operand.base].add(node)
        self.results = {node.base for node in graph.results()}

    def rule(self, g: GraphBuilder, node: Node, inputs: list[Node]) -> Node:
        found = None
        if node.dtype is DType.F32 and isinstance(node.op, MatMul):
            found = self._attention(g, node)
        elif self.attention_only:
            pass
        elif node.dtype is DType.F32 and node.op in (pw.MULTIPLY, pw.DIVIDE):
            found = self._norm(g, node) or self._gelu(g, node)
        elif node.op == pw.ADD:
            found = self._biased(g, node)
        self.has_matched |= found is not None
        self.new[node] = found or g.add(node.op, *inputs)
        return self.new[node]

    def _private(self, x: Node, uses: int = 1) -> bool:
        """Whether nothing outside the pattern needs it, so that matching does not compute it twice."""
        return len(self.users[x.base]) <= uses and x.base not in self.results

    def _factors(self, x: Node, depth: int = 3, stop: Node | None = None) -> tuple[float, list[Node]]:
        """`x` as a constant times other factors."""
        if (value := self.number(x)) is not None:
            return value, []
        if depth and not (stop and _same(x, stop)):
            if x.op == pw.MULTIPLY:
                (a, left), (b, right) = (self._factors(y, depth - 1, stop) for y in x.inputs)
                return a * b, left + right
            if x.op == pw.DIVIDE and (divisor := self.number(x.inputs[1])):
                value, factors = self._factors(x.inputs[0], depth - 1, stop)
                return value / divisor, factors
        return 1, [x]

    def _unscaled(self, x: Node) -> tuple[float, Node]:
        """Takes off one constant factor, if there is one."""
        value, factors = self._factors(x, 1)
        return (value, factors[0]) if len(factors) == 1 and math.isfinite(value) else (1, x)

    def _is_power(self, y: Node, coefficient: float, x: Node, power: int) -> bool:
        value, factors = self._factors(y, stop=x)
        return math.isclose(value, coefficient, rel_tol=_ROUNDING) and [_same(f, x) for f in factors] == [True] * power

    def _gelu(self, g: GraphBuilder, node: Node) -> Node | None:
        """`x * (1 + erf(x / sqrt(2))) / 2`, or its tanh form, with the factors in any order."""
        for depth in (1, 2):
            half, factors = self._factors(node, depth)
            for x, gate in (factors, factors[::-1]) if half == 0.5 and len(factors) == 2 else ():
                for one, curve in _either_way(gate, pw.ADD):
                    if self.number(one) == 1 and (formula := self._gelu_curve(curve, x)):
                        return g.add(formula, self.new[x])
        return None

    def _gelu_curve(self, curve: Node, x: Node) -> pw.Formula | None:
        if curve.op == pw.FUNCTIONS["erf"]:
            return pw.GELU if self._is_power(curve.inputs[0], math.sqrt(0.5), x, 1) else None
        for argument in _operands(curve, pw.FUNCTIONS["tanh"]):
            scale, inner = self._unscaled(argument)
            for linear, cubic in (
                _either_way(inner, pw.ADD) if math.isclose(scale, math.sqrt(2 / math.pi), rel_tol=_ROUNDING) else ()
            ):
                if _same(linear, x) and self._is_power(cubic, 0.044715, x, 3):
                    return pw.GELU_TANH
        return None

    def _mean_of(self, x: Node) -> Node | None:
        """The node whose rows `x` holds the means of."""
        match _operands(_per_row(x), pw.DIVIDE):
            case (total, count) if (sums := _per_row(total)) and sums.op == Reduce("sum"):
                return sums.inputs[0] if self.number(count) == sums.inputs[0].shape[-1] else None
        return None

    def _norm(self, g: GraphBuilder, node: Node) -> Node | None:
        """`x / sqrt(mean(x * x) + eps)` along the last axis, which is a layer norm if `x` has just been centred."""
        candidates = [(node.inputs[0], _per_row(node.inputs[1]))] if node.op == pw.DIVIDE else []
        for x, factor in _either_way(node, pw.MULTIPLY):
            if (inverse := _operands(_per_row(factor), pw.DIVIDE)) and self.number(inverse[0]) == 1:
                candidates.append((x, _per_row(inverse[1])))
        for x, root in candidates:
            for power, eps in (pair for inner in _operands(root, pw.SQRT) for pair in _either_way(inner, pw.ADD)):
                squares, value = _operands(self._mean_of(power), pw.MULTIPLY), self.number(eps)
                if value is not None and squares and all(self._equal(y, x) for y in squares):
                    match _operands(x, pw.SUBTRACT):
                        case (raw, mean) if (averaged := self._mean_of(mean)) and _same(averaged, raw):
                            return g.add(LayerNorm(value), self.new[raw])
                    return g.add(RmsNorm(value), self.new[x])
        return None

    def _equal(self, x: Node, y: Node) -> bool:
        """Some exporters subtract the mean twice, once for the variance and once for the result."""
        return _same(x, y) or (x.op == y.op == pw.SUBTRACT and all(map(_same, x.inputs, y.inputs)))

    def _biased(self, g: GraphBuilder, node: Node) -> Node | None:
        for total, bias in _either_way(node, pw.ADD):
            if (
                isinstance(total.op, MatMul)
                and len(total.inputs) == 2
                and total.inputs[1].rank == 2
                and self._private(total)
            ):
                view, columns = Alias.of(bias).view, node.shape[-1:]
                if isinstance(bias.base.op, Weight) and axes_in(*view.index) <= axes_in(identity(node.shape)[-1]):
                    g.sources = merged_sources([total, node])
                    row = g.view(self.new[bias], columns, (*[0] * (node.rank - 1), *identity(columns)))
                    return g.add(MatMul(), *(self.new[x] for x in total.inputs), row)
        return None

    def _attention(self, g: GraphBuilder, node: Node) -> Node | None:
        """`softmax(scale * q @ k + mask) @ v`, where the scale may be on either factor or on their product."""
        weights, v = node.inputs[:2]
        inside = [weights := self._same_matrices(weights)]
        undefined: Undefined = "nan"
        if isinstance(weights.op, pw.Where) and self.number(weights.inputs[1]) == 0:
            test, _, weights = weights.inputs
            if _operands(test, pw.NOT_EQUAL) != (weights, weights) or not self._private(weights, uses=2):
                return None
            undefined = "zero"
        if len(node.inputs) > 2 or node.rank < 3 or v.rank != node.rank or not isinstance(weights.op, Softmax):
            return None
        inside.append(scores := self._same_matrices(weights.inputs[0]))
        sums = (pair for pair in _either_way(scores, pw.ADD) if self._is_scaled_product(pair[0]))
        scores, *masks = next(sums, (scores,))
        scale, scaled = self._unscaled(scores := self._same_matrices(scores))
        products = self._same_matrices(scaled)
        if not isinstance(products.op, MatMul) or [x.rank for x in products.inputs] != [products.rank] * 2:
            return None
        if 0 in (*products.inputs[1].shape, *node.shape) or not all(map(self._private, (*inside, scores, products))):
            return None
        g.sources = merged_sources([products, weights, node])
        (q_scale, q), (k_scale, k) = (self._without_scale(g, x) for x in products.inputs)
        outer = (product(node.shape[:-3]), node.shape[-3])
        operands = [g.reshape(x, (*outer, *x.shape[-2:])) for x in (q, g.move_axis(k, -1, -2), self.new[v])]
        for mask in (g.reshape(self.new[x], weights.shape) for x in masks):
            # Simplifying shrinks this copy to the axes along which the mask really varies.
            by_key = g.add(pw.Copy(), g.move_axis(mask, -1, -2))
            operands.append(g.reshape(by_key, (*outer, *by_key.shape[-2:])))
        result = g.add(Attention(scale * q_scale * k_scale, False, undefined), *operands)
        return g.reshape(g.permute(result, (0, 2, 1, 3)), node.shape)

    def _same_matrices(self, x: Node) -> Node:
        """What `x` is a reshape of, if only the batch was regrouped."""
        return base if (base := _unshaped(x)).shape[-2:] == x.shape[-2:] else x

    def _is_scaled_product(self, x: Node) -> bool:
        return isinstance(self._same_matrices(self._unscaled(self._same_matrices(x))[1]).op, MatMul)

    def _without_scale(self, g: GraphBuilder, x: Node) -> tuple[float, Node]:
        scale, inner = self._unscaled(x.base)
        return scale, g.add(Alias.of(x).view, self.new[inner])
