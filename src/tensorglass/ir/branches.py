"""Finds the nodes that need to run only when a `Choice` (an if-else) takes one side.

The graph has no nested blocks, so a node belongs to a branch if only that branch uses its value.
"""

from tensorglass.ir.control import Effect
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Choice

# When a node runs: each enclosing condition and the value that it must have, the outermost first.
BranchPath = tuple[tuple[Node, bool], ...]


def branch_paths(graph: Graph) -> dict[Node, BranchPath]:
    """Map each node inside a branch to the conditions under which it runs. Nodes that always run are left out."""
    if not any(isinstance(node.op, Choice | Effect) for node in graph.nodes):
        return {}
    order = {node: n for n, node in enumerate(graph.nodes)}
    paths: dict[Node, BranchPath] = dict.fromkeys(graph.results(), ())
    operands_of = graph.dependencies()
    for node in reversed(graph.nodes):
        path = paths.get(node, ())
        first_condition = len(node.inputs) - len(node.op.path) if isinstance(node.op, Effect) else len(node.inputs)
        if isinstance(node.op, Effect):
            path = tuple(zip(node.inputs[first_condition:], node.op.path, strict=True))
        # A node can't be guarded by a condition that is computed after it.
        too_late = [n for n, (condition, _) in enumerate(path) if order[condition] > order[node]]
        if too_late:
            path = path[: too_late[0]]
        paths[node] = path
        for number, operand in enumerate(operands_of(node)):
            use = path
            if first_condition <= number < len(node.inputs):  # A condition is needed only if the outer ones hold.
                use = path[: number - first_condition]
            elif isinstance(node.op, Choice) and number in (1, 2):
                is_then_side = number == 1
                use += ((node.inputs[0], is_then_side),)
            paths[operand] = _common_prefix(use, paths.get(operand, use))
    return {node: path for node, path in paths.items() if path}


def _common_prefix(path: BranchPath, other: BranchPath) -> BranchPath:
    return next(path[:n] for n in range(len(path), -1, -1) if path[:n] == other[:n])
