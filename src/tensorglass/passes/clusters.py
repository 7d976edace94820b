"""Orders the graph so that native code runs in as few stretches as the fallbacks allow."""

from dataclasses import replace

from tensorglass.ir.branches import branch_paths
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, HostCall


def cluster_native_nodes(graph: Graph) -> Graph:
    """Give each node the earliest phase its operands allow: even phases are native, odd ones are the host's.

    Edges only go to the same phase or a later one, so the clusters have no cycle.
    """
    phases: dict[Node, int] = {}
    last_effect, paths = 0, branch_paths(graph)
    for node in graph.nodes:
        has_effects = isinstance(node.op, HostCall) and node.op.has_effects
        # Calls that draw random numbers keep their order, so that a seed gives what it gives in the model.
        earliest = max(
            [last_effect if has_effects else 0, *(phases[x] for x in (*node.inputs, *dict(paths.get(node, ()))))]
        )
        phases[node] = earliest + (earliest % 2 != isinstance(node.op, HostCall | Adopt))
        last_effect = phases[node] if has_effects else last_effect
    return replace(graph, nodes=sorted(graph.nodes, key=phases.__getitem__))
