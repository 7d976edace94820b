"""Schedules a graph: fuses it, lowers it to kernel launches, orders them and assigns in-place buffers."""

from dataclasses import dataclass, replace

from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.branches import branch_paths
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.control import Marker, VariableRead
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.loops import nest_loops
from tensorglass.ir.operators import Adopt, HostCall, Leaf
from tensorglass.ir.pointwise import Copy
from tensorglass.schedule.fusion import Fusion, fuse
from tensorglass.schedule.in_place import BufferAliases
from tensorglass.schedule.lowering import KernelWriter, Launch, lower, pieces_of
from tensorglass.schedule.ordering import order_launches
from tensorglass.schedule.variables import assign_variables


@dataclass(frozen=True)
class Schedule:
    """A graph's launches in execution order, and the buffers that its values share."""

    # The graph that was given, with copies added so that each result has a buffer of its own.
    graph: Graph
    launches: list[Launch]
    aliases: BufferAliases


@tracing.span(Kind.COMPILE, "schedule")
def schedule(graph: Graph) -> Schedule:
    """Turn an optimized graph into an ordered list of fused kernel launches and host calls."""
    graph = _separate_results(graph)
    fusion = fuse(graph)
    launches, aliases = order_launches(graph, _lower_graph(graph, fusion))
    launches = assign_variables(launches, aliases) + _update_copies(graph, aliases)
    return Schedule(_relocate_names(graph, fusion), launches, aliases)


def _lower_graph(graph: Graph, fusion: Fusion) -> list[Launch]:
    """Build the launches for every stored node, in the graph's order, each under its node's branch conditions."""
    paths = branch_paths(graph)
    launches: list[Launch] = []
    for node in nest_loops(graph, paths):
        if node not in fusion.stored or isinstance(node.op, Leaf | VariableRead):
            continue
        if isinstance(node.op, HostCall | Adopt | Marker):
            node_launches = [Launch(None, (node, *node.inputs), node.sources)]
        elif 0 in node.shape:
            continue
        else:
            node_launches = lower(node, fusion)
        launches += [replace(launch, path=paths.get(node, ()) + launch.path) for launch in node_launches]
    return launches


def _update_copies(graph: Graph, aliases: BufferAliases) -> list[Launch]:
    """Build a copy into its target for each update that was not computed in place."""
    copies = []
    for target, value in graph.updates.items():
        if aliases.get(value) is not target and 0 not in target.shape:
            copy = KernelWriter(target, Fusion(stored={value}, matmuls={})).pointwise(value)
            copies.append(replace(copy, sources=value.sources))
    return copies


def _relocate_names(graph: Graph, fusion: Fusion) -> Graph:
    """Point each name of a value that a matmul writes straight into a concatenation at its slice of that buffer."""
    slices = {}
    for concatenation in fusion.piecewise:
        for piece, view in pieces_of(concatenation):
            if piece in fusion.destinations:
                slices[piece] = Alias(concatenation, view)
    names = {}
    for name, alias in graph.names.items():
        names[name] = alias.within(slices[alias.node]) if alias.node in slices else alias
    return replace(graph, names=names)


def _separate_results(graph: Graph) -> Graph:
    """Add copies so that no result shares memory with an input, a weight or another result, even an equal one."""
    g = GraphBuilder()
    taken: set[Node] = set()

    def separate(node: Node) -> Node:
        if not isinstance(node.op, HostCall) and (node in taken or isinstance(node.op, Leaf | Adopt | VariableRead)):
            g.sources = node.sources
            node = g.add(Copy(), node)
        taken.add(node)
        return node

    updates = {target: separate(value) for target, value in graph.updates.items()}
    outputs = [separate(node) for node in graph.outputs]
    return replace(graph, nodes=graph.nodes + g.nodes, outputs=outputs, updates=updates)
