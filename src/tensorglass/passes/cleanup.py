"""General passes: dead code elimination, common subexpression elimination, and naming values for the debugger."""

from dataclasses import replace

from tensorglass.ir.branches import BranchPath, branch_paths
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.control import Marker
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.operators import Full, HostCall, Iota, Operator, ViewOp


def track_values(graph: Graph) -> Graph:
    """Replace `graph.names` with a name for every computed node: its position in `graph.nodes`.

    Later passes carry names along, so the compiled program can tell the debugger where each value is stored, if it is.
    """
    names = {
        str(number): Alias.of(node)
        for number, node in enumerate(graph.nodes)
        if not isinstance(node.op, ViewOp | Full | Iota | HostCall | Marker)
    }
    return replace(graph, names=names)


def drop_dead_nodes(graph: Graph) -> Graph:
    """Remove the nodes that no result depends on, and their names. Inputs and weights stay even if unused."""
    nodes = graph.needed_by([*graph.results(), *graph.inputs, *graph.updates, *graph.weight_nodes()])
    alive = set(nodes)
    names = {name: alias for name, alias in graph.names.items() if alias.node in alive}
    return replace(graph, nodes=nodes, names=names)


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Replace nodes that apply the same operator to the same operands with one node, which gets all their sources."""
    class_of = _equivalence_classes(graph)
    merged: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        first, *others = class_of[node]
        if others and node is first:
            g.sources = merged_sources(class_of[node])
            merged[first] = g.add(node.op, *inputs)
        return merged.get(first)

    return rewrite(graph, rule)


def _equivalence_classes(graph: Graph) -> dict[Node, list[Node]]:
    """Map each node to all the nodes that it can be merged with, itself included, in the graph's order."""
    classes: dict[tuple[Operator, tuple[Node, ...], BranchPath], list[Node]] = {}
    # Shared between two branches, a value would be computed when neither is taken, and its checks might then fail.
    paths = branch_paths(graph)
    class_of: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, HostCall):  # Two equal calls may draw different random numbers.
            class_of[node] = [node]
            continue
        representatives = tuple(class_of[x][0] for x in node.inputs)
        key = (node.op, representatives, paths.get(node, ()))
        class_of[node] = classes.setdefault(key, [])
        class_of[node].append(node)
    return class_of
