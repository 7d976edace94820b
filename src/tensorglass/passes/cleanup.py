"""Passes that remove work without looking at what operators mean."""

from dataclasses import replace

from tensorglass.ir.branches import BranchPath, branch_paths
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node, merged_sources
from tensorglass.ir.operators import Full, HostCall, Iota, Operator, ViewOp


def track_values(graph: Graph) -> Graph:
    """Name each computed node by its number, in place of the modules' names.

    Passes carry names along, so the program can then say where each value of this graph lies, if it is stored.
    """
    computed = ((n, x) for n, x in enumerate(graph.nodes) if not isinstance(x.op, ViewOp | Full | Iota | HostCall))
    return replace(graph, names={str(n): Alias.of(node) for n, node in computed})


def drop_dead_nodes(graph: Graph) -> Graph:
    nodes = graph.needed_by([*graph.results(), *graph.inputs, *graph.updates, *graph.weight_nodes()])
    alive = set(nodes)
    return replace(graph, nodes=nodes, names={name: at for name, at in graph.names.items() if at.node in alive})


def merge_common_subexpressions(graph: Graph) -> Graph:
    classes: dict[tuple[Operator, tuple[Node, ...], BranchPath], list[Node]] = {}
    # Shared between two branches, a value would be computed when neither is taken, and its checks might then fail.
    paths = branch_paths(graph)
    equals: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, HostCall):  # Two equal calls may draw different random numbers.
            equals[node] = [node]
        else:
            equals[node] = classes.setdefault(
                (node.op, tuple(equals[x][0] for x in node.inputs), paths.get(node, ())), []
            )
            equals[node].append(node)
    merged: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        first, *others = equals[node]
        if others and node is first:
            g.sources = merged_sources(equals[node])
            merged[first] = g.add(node.op, *inputs)
        return merged.get(first)

    return rewrite(graph, rule)
