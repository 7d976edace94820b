"""Pattern matching: finds attention, norms, GELU and matmul biases that a model or its exporter wrote out in parts.

Axes and permutations are index maps in our graph, so a pattern either reads exactly the right elements or fails.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.indexing import flatten, identity
from tensorglass.ir.operators import (
    Attention,
    Full,
    LayerNorm,
    MatMul,
    NanPolicy,
    Operator,
    Reduce,
    RmsNorm,
    Softmax,
    ViewOp,
    Weight,
)
from tensorglass.ir.sizes import axes_in, product
from tensorglass.ir.types import DType

# Gives the one value that all of a node's elements always have, or None.
ConstantValue = Callable[[Node], float | None]

# Constants such as the square root of 2 are matched to within a few float32 rounding errors.
_TOLERANCE = 3e-7


def literal_value(node: Node) -> float | None:
    """Give the value of a node that is one number everywhere."""
    return node.op.value if isinstance(node.op, Full) else None


def recognise_patterns(graph: Graph, constant_value: ConstantValue, attention_only: bool) -> Graph:
    """Replace each written-out attention, layer norm, RMS norm, GELU or matmul-plus-bias with a single operator.

    For example, `softmax(q @ k.T * scale) @ v` becomes `Attention(q, k, v)`.

    `attention_only` is for a model whose author wrote a norm or a GELU out on purpose. Fusion makes one kernel of
    that anyway, with the author's own rounding, but only the `Attention` operator avoids storing the scores.
    The named values inside a pattern stay in the graph, unused, so that the debugger can recompute them.
    """
    matcher = _Matcher(graph, constant_value, attention_only)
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


def _same(x: Node, y: Node) -> bool:
    """Tell whether two nodes are the same view of the same node."""
    return Alias.of(x) == Alias.of(y)


def _skip_batch_reshape(x: Node) -> Node:
    """Return the node that `x` is a reshape of, if the reshape leaves the last two axes alone. Otherwise return `x`."""
    is_reshape = isinstance(x.op, ViewOp) and x.op.keeps_order(x.base.type)
    return x.base if is_reshape and x.shape[-2:] == x.base.shape[-2:] else x


def _per_row(x: Node) -> Node | None:
    """If `x` broadcasts one value along each of its rows, return the node that holds those values in row order."""
    if not isinstance(x.op, ViewOp):
        return x if x.shape[-1:] == (1,) else None
    in_order = flatten(x.op.index, x.base.shape) == flatten(identity(x.shape)[:-1], x.shape[:-1])
    return x.base if in_order and x.base.type.count == product(x.shape[:-1]) else None


def _operands(x: Node | None, op: Operator) -> tuple[Node, ...]:
    """Return the operands of `x` if its operator is `op`, and otherwise an empty tuple."""
    return x.inputs if x is not None and x.op == op else ()


def _either_way(x: Node | None, op: Operator) -> list[tuple[Node, ...]]:
    """List both orders of the operands of `x` if its operator is the commutative `op`, and otherwise none."""
    pair = _operands(x, op)
    return [pair, pair[::-1]] if pair else []


def _same_or_recomputed(x: Node, y: Node) -> bool:
    """Tell whether two nodes are the same value, or the same subtraction done twice.

    Some exporters subtract the mean twice, once for the variance and once for the result.
    """
    return _same(x, y) or (x.op == y.op == pw.SUBTRACT and all(map(_same, x.inputs, y.inputs)))


@dataclass(frozen=True)
class _AttentionMatch:
    """The parts of `softmax(scale * (q @ k) + mask) @ v` in the old graph. `qk` is the first matmul."""

    qk: Node
    scale: float
    mask: Node | None
    softmax: Node
    undefined: NanPolicy


class _Matcher:
    """The rewrite rule that tries each pattern at each node, taking the node as the pattern's last operator.

    Patterns are matched in the old graph. `new` maps each old node to its counterpart in the graph being built.
    """

    def __init__(self, graph: Graph, constant_value: ConstantValue, attention_only: bool) -> None:
        self.attention_only = attention_only
        self.constant_value = constant_value
        self.has_matched = False
        self.new: dict[Node, Node] = {}
        # Only live nodes count as users, and using a view counts as using its base.
        self.users: dict[Node, set[Node]] = {node: set() for node in graph.nodes}
        for node in graph.needed_by(graph.results()):
            if not isinstance(node.op, ViewOp):
                for operand in node.inputs:
                    self.users[operand.base].add(node)
        self.results = {node.base for node in graph.results()}

    def rule(self, g: GraphBuilder, node: Node, inputs: list[Node]) -> Node:
        """Build the replacement for the pattern that ends at `node`, or else a copy of `node`."""
        found = None
        if node.dtype is DType.F32 and isinstance(node.op, MatMul):
            found = self._attention(g, node)
        elif self.attention_only:
            pass
        elif node.dtype is DType.F32 and node.op in (pw.MULTIPLY, pw.DIVIDE):
            found = self._norm(g, node) or self._gelu(g, node)
        elif node.op == pw.ADD:
            found = self._matmul_with_bias(g, node)
        self.has_matched |= found is not None
        self.new[node] = found or g.add(node.op, *inputs)
        return self.new[node]

    def _is_internal(self, x: Node, uses: int = 1) -> bool:
        """Tell whether only the pattern's own `uses` need `x`, so that a match would not compute it twice."""
        return len(self.users[x.base]) <= uses and x.base not in self.results

    def _factors(self, x: Node, depth: int = 3, stop: Node | None = None) -> tuple[float, list[Node]]:
        """Write `x` as a constant times a list of other factors.

        This looks through `depth` levels of multiplications and of divisions by constants, but never into `stop`.
        """
        value = self.constant_value(x)
        if value is not None:
            return value, []
        if depth == 0 or (stop and _same(x, stop)):
            return 1, [x]
        if x.op == pw.MULTIPLY:
            left_value, left_factors = self._factors(x.inputs[0], depth - 1, stop)
            right_value, right_factors = self._factors(x.inputs[1], depth - 1, stop)
            return left_value * right_value, left_factors + right_factors
        if x.op == pw.DIVIDE and (divisor := self.constant_value(x.inputs[1])):
            value, factors = self._factors(x.inputs[0], depth - 1, stop)
            return value / divisor, factors
        return 1, [x]

    def _split_scale(self, x: Node) -> tuple[float, Node]:
        """Return `c, y` if `x` is `c * y` for a finite constant `c`, and otherwise `1, x`."""
        value, factors = self._factors(x, 1)
        return (value, factors[0]) if len(factors) == 1 and math.isfinite(value) else (1, x)

    def _is_power(self, y: Node, coefficient: float, x: Node, power: int) -> bool:
        """Tell whether `y` is `coefficient * x**power`, written as multiplications."""
        value, factors = self._factors(y, stop=x)
        is_power = len(factors) == power and all(_same(factor, x) for factor in factors)
        return is_power and math.isclose(value, coefficient, rel_tol=_TOLERANCE)

    def _gelu(self, g: GraphBuilder, node: Node) -> Node | None:
        """Replace `x * (1 + erf(x / sqrt(2))) / 2` or its tanh approximation with GELU, whatever the factors' order."""
        for depth in (1, 2):
            coefficient, factors = self._factors(node, depth)
            if coefficient != 0.5 or len(factors) != 2:
                continue
            for x, gate in (factors, factors[::-1]):
                for one, curve in _either_way(gate, pw.ADD):
                    if self.constant_value(one) == 1 and (formula := self._gelu_formula(curve, x)):
                        return g.add(formula, self.new[x])
        return None

    def _gelu_formula(self, curve: Node, x: Node) -> pw.Formula | None:
        """Return `GELU` if `curve` is the erf term in the GELU of `x`, or `GELU_TANH` if it is the tanh term."""
        if curve.op == pw.FUNCTIONS["erf"]:
            return pw.GELU if self._is_power(curve.inputs[0], math.sqrt(0.5), x, 1) else None
        if curve.op != pw.FUNCTIONS["tanh"]:
            return None
        scale, polynomial = self._split_scale(curve.inputs[0])
        if not math.isclose(scale, math.sqrt(2 / math.pi), rel_tol=_TOLERANCE):
            return None
        for linear, cubic in _either_way(polynomial, pw.ADD):
            if _same(linear, x) and self._is_power(cubic, 0.044715, x, 3):
                return pw.GELU_TANH
        return None

    def _mean_of(self, x: Node) -> Node | None:
        """Return `y` if `x` is the mean of `y` along its last axis, written as a sum and a division."""
        division = _operands(_per_row(x), pw.DIVIDE)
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
                if averaged and _same(averaged, uncentred):
                    return g.add(LayerNorm(eps), self.new[uncentred])
            return g.add(RmsNorm(eps), self.new[x])
        return None

    def _row_divisions(self, node: Node) -> list[tuple[Node, Node | None]]:
        """List each `x, d` for which `node` is `x / d` or `x * (1 / d)`. `d` is None unless it is one value a row."""
        if node.op == pw.DIVIDE:
            return [(node.inputs[0], _per_row(node.inputs[1]))]
        divisions = []
        for x, factor in _either_way(node, pw.MULTIPLY):
            reciprocal = _operands(_per_row(factor), pw.DIVIDE)
            if reciprocal and self.constant_value(reciprocal[0]) == 1:
                divisions.append((x, _per_row(reciprocal[1])))
        return divisions

    def _rms_epsilon(self, root: Node | None, x: Node) -> float | None:
        """Return `eps` if `root` is `sqrt(mean(x * x) + eps)` for a constant `eps`."""
        if root is None or root.op != pw.SQRT:
            return None
        for mean_square, addend in _either_way(root.inputs[0], pw.ADD):
            factors = _operands(self._mean_of(mean_square), pw.MULTIPLY)
            eps = self.constant_value(addend)
            if eps is not None and factors and all(_same_or_recomputed(y, x) for y in factors):
                return eps
        return None

    def _matmul_with_bias(self, g: GraphBuilder, node: Node) -> Node | None:
        """Replace `a @ b + bias` with one `MatMul`, if the bias is a weight that varies only from column to column."""
        for matmul, bias in _either_way(node, pw.ADD):
            can_take_bias = isinstance(matmul.op, MatMul) and len(matmul.inputs) == 2 and matmul.inputs[1].rank == 2
            if not can_take_bias or not self._is_internal(matmul) or not isinstance(bias.base.op, Weight):
                continue
            if axes_in(*Alias.of(bias).view.index) <= axes_in(identity(node.shape)[-1]):
                g.sources = merged_sources([matmul, node])
                columns = node.shape[-1:]
                first_row = (0,) * (node.rank - 1) + identity(columns)
                row = g.view(self.new[bias], columns, first_row)
                return g.add(MatMul(), *(self.new[x] for x in matmul.inputs), row)
        return None

    def _attention(self, g: GraphBuilder, node: Node) -> Node | None:
        """Replace `softmax(scale * q @ k + mask) @ v` with `Attention`. The scale may be on `q`, `k` or `q @ k`."""
        found = self._match_attention(node)
        if found is None:
            return None
        g.sources = merged_sources([found.qk, found.softmax, node])
        q_scale, q = self._without_scale(g, found.qk.inputs[0])
        k_scale, k_transposed = self._without_scale(g, found.qk.inputs[1])
        k = g.move_axis(k_transposed, -1, -2)
        v = self.new[node.inputs[1]]
        batch_and_heads = (product(node.shape[:-3]), node.shape[-3])
        operands = [g.reshape(x, (*batch_and_heads, *x.shape[-2:])) for x in (q, k, v)]
        if found.mask is not None:
            mask = g.reshape(self.new[found.mask], found.softmax.shape)
            # Simplifying shrinks this copy to the axes along which the mask really varies.
            by_key = g.add(pw.Copy(), g.move_axis(mask, -1, -2))
            operands.append(g.reshape(by_key, (*batch_and_heads, *by_key.shape[-2:])))
        op = Attention(scale=found.scale * q_scale * k_scale, causal=False, undefined=found.undefined)
        result = g.add(op, *operands)
        return g.reshape(g.permute(result, (0, 2, 1, 3)), node.shape)

    def _match_attention(self, node: Node) -> _AttentionMatch | None:
        """Find the parts of an attention whose last matmul is `node`, provided that nothing else needs its scores."""
        probabilities = _skip_batch_reshape(node.inputs[0])
        v = node.inputs[1]
        softmax = probabilities
        undefined: NanPolicy = "nan"
        # The model may replace the softmax's NaNs with zeros: `where(p != p, 0, p)`.
        if isinstance(probabilities.op, pw.Where) and self.constant_value(probabilities.inputs[1]) == 0:
            is_nan, _, softmax = probabilities.inputs
            if _operands(is_nan, pw.NOT_EQUAL) != (softmax, softmax) or not self._is_internal(softmax, uses=2):
                return None
            undefined = "zero"
        if len(node.inputs) > 2 or node.rank < 3 or v.rank != node.rank or not isinstance(softmax.op, Softmax):
            return None

        masked_scores = _skip_batch_reshape(softmax.inputs[0])
        scores, mask = self._split_mask(masked_scores)
        scale, qk = self._split_score_scale(scores)
        if not isinstance(qk.op, MatMul) or [x.rank for x in qk.inputs] != [qk.rank, qk.rank]:
            return None
        is_empty = 0 in (*qk.inputs[1].shape, *node.shape)
        if is_empty or not all(map(self._is_internal, (probabilities, masked_scores, scores, qk))):
            return None
        return _AttentionMatch(qk=qk, scale=scale, mask=mask, softmax=softmax, undefined=undefined)

    def _split_mask(self, x: Node) -> tuple[Node, Node | None]:
        """Return `scores, mask` if `x` is a possibly scaled matmul plus a mask, and otherwise `x, None`."""
        for addend, mask in _either_way(x, pw.ADD):
            scores = _skip_batch_reshape(addend)
            _, unscaled = self._split_score_scale(scores)
            if isinstance(unscaled.op, MatMul):
                return scores, mask
        return x, None

    def _split_score_scale(self, scores: Node) -> tuple[float, Node]:
        """Take a constant factor off `scores`, and then any reshape of the batch axes."""
        scale, unscaled = self._split_scale(scores)
        return scale, _skip_batch_reshape(unscaled)

    def _without_scale(self, g: GraphBuilder, x: Node) -> tuple[float, Node]:
        """Take a constant factor off `x`, looking through a view. Return the factor, and the rest in the new graph."""
        scale, unscaled = self._split_scale(x.base)
        return scale, g.add(Alias.of(x).view, self.new[unscaled])
