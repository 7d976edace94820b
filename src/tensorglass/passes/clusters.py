"""Reorders the graph so that a call switches between compiled code and Python fallbacks as seldom as possible."""

from dataclasses import replace

from tensorglass.ir.branches import branch_paths
from tensorglass.ir.control import Marker
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, HostCall


def cluster_native_nodes(graph: Graph) -> Graph:
    """Sort the nodes into alternating runs of compiled nodes and host calls, with as few runs as possible.

    Each node gets the earliest phase that its operands allow: even phases are compiled, and odd ones run in Python.
    Edges only go to the same phase or a later one, so sorting by phase keeps the order topological.
    """
    if any(isinstance(node.op, Marker) for node in graph.nodes):  # A check must stay before what relies on it.
        return graph
    phases: dict[Node, int] = {}
    paths = branch_paths(graph)
    last_effect_phase = 0
    for node in graph.nodes:
        conditions = [condition for condition, _ in paths.get(node, ())]
        phase = max((phases[x] for x in (*node.inputs, *conditions)), default=0)
        has_effects = isinstance(node.op, HostCall) and node.op.has_effects
        if has_effects:
            # Calls that draw random numbers keep their order, so that a seed gives what it gives in the model.
            phase = max(phase, last_effect_phase)
        is_host_phase = phase % 2 == 1
        if is_host_phase != isinstance(node.op, HostCall | Adopt):
            phase += 1
        phases[node] = phase
        if has_effects:
            last_effect_phase = phase
    return replace(graph, nodes=sorted(graph.nodes, key=phases.__getitem__))
