"""What the pattern-matching passes share: the rewrite rule's bookkeeping, and tests of a node's form.

Axes and permutations are index maps in our graph, so a pattern either reads exactly the right elements or fails.
"""

import abc
import math
from collections.abc import Callable

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Full, Operator, ViewOp

# Gives the one value that all of a node's elements always have, or None.
ConstantValue = Callable[[Node], float | None]


def literal_value(node: Node) -> float | None:
    """Give the value of a node that is one number everywhere."""
    return node.op.value if isinstance(node.op, Full) else None


def same_view(x: Node, y: Node) -> bool:
    """Tell whether two nodes are the same view of the same node."""
    return Alias.of(x) == Alias.of(y)


def operands_of(x: Node | None, op: Operator) -> tuple[Node, ...]:
    """Return the operands of `x` if its operator is `op`, and otherwise an empty tuple."""
    return x.inputs if x is not None and x.op == op else ()


def either_way(x: Node | None, op: Operator) -> list[tuple[Node, ...]]:
    """List both orders of the operands of `x` if its operator is the commutative `op`, and otherwise none."""
    pair = operands_of(x, op)
    return [pair, pair[::-1]] if pair else []


class Matcher(abc.ABC):
    """A rewrite rule that tries its patterns at each node, taking the node as the pattern's last operator.

    Patterns are matched in the old graph. `new` maps each old node to its counterpart in the graph being built.
    """

    def __init__(self, graph: Graph, constant_value: ConstantValue) -> None:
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

    @abc.abstractmethod
    def replacement(self, g: GraphBuilder, node: Node) -> Node | None:
        """Build the replacement for the pattern that ends at `node`, if one does."""

    def rule(self, g: GraphBuilder, node: Node, inputs: list[Node]) -> Node:
        """Build the replacement for `node`, or else a copy of it. This is the rule to give to `rewrite`."""
        found = self.replacement(g, node)
        self.has_matched |= found is not None
        self.new[node] = found or g.add(node.op, *inputs)
        return self.new[node]

    def is_internal(self, x: Node, uses: int = 1) -> bool:
        """Tell whether only the pattern's own `uses` need `x`, so that a match would not compute it twice."""
        return len(self.users[x.base]) <= uses and x.base not in self.results

    def factors(self, x: Node, depth: int = 3, stop: Node | None = None) -> tuple[float, list[Node]]:
        """Write `x` as a constant times a list of other factors.

        This looks through `depth` levels of multiplications and of divisions by constants, but never into `stop`.
        """
        value = self.constant_value(x)
        if value is not None:
            return value, []
        if depth == 0 or (stop and same_view(x, stop)):
            return 1, [x]
        if x.op == pw.MULTIPLY:
            left_value, left_factors = self.factors(x.inputs[0], depth - 1, stop)
            right_value, right_factors = self.factors(x.inputs[1], depth - 1, stop)
            return left_value * right_value, left_factors + right_factors
        if x.op == pw.DIVIDE and (divisor := self.constant_value(x.inputs[1])):
            value, factors = self.factors(x.inputs[0], depth - 1, stop)
            return value / divisor, factors
        return 1, [x]

    def split_scale(self, x: Node) -> tuple[float, Node]:
        """Return `c, y` if `x` is `c * y` for a finite constant `c`, and otherwise `1, x`."""
        value, factors = self.factors(x, 1)
        return (value, factors[0]) if len(factors) == 1 and math.isfinite(value) else (1, x)
