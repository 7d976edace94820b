"""Which nodes belong to a branch. The graph is flat, so that follows from how each value is used."""

from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Choice

# Conditions and the values that they must have, the outermost first.
BranchPath = tuple[tuple[Node, bool], ...]


def branch_paths(graph: Graph) -> dict[Node, BranchPath]:
    """For each node that not every call needs, when it is needed."""
    if not any(isinstance(node.op, Choice) for node in graph.nodes):
        return {}
    order = {node: n for n, node in enumerate(graph.nodes)}
    paths: dict[Node, BranchPath] = dict.fromkeys(graph.results(), ())
    for node in reversed(graph.nodes):
        # What comes before a condition can't wait for it.
        late = [n for n, (condition, _) in enumerate(paths.get(node, ())) if order[condition] > order[node]]
        paths[node] = paths.get(node, ())[: min(late, default=None)]
        for number, operand in enumerate(node.inputs):
            path = paths[node]
            if isinstance(node.op, Choice) and number:
                path += ((node.inputs[0], number == 1),)
            paths[operand] = _shared_start(path, paths.get(operand, path))
    return {node: path for node, path in paths.items() if path}


def _shared_start(path: BranchPath, other: BranchPath) -> BranchPath:
    return next(path[:n] for n in range(len(path), -1, -1) if path[:n] == other[:n])
