"""From a graph to an ordered list of launches, and which values share a buffer."""

from dataclasses import dataclass, replace

from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.branches import branch_paths
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Adopt, HostCall, Leaf
from tensorglass.ir.pointwise import Copy
from tensorglass.schedule.fusion import Fusion, fuse
from tensorglass.schedule.in_place import BufferAliases
from tensorglass.schedule.lowering import KernelWriter, Launch, lower, pieces_of
from tensorglass.schedule.ordering import order_launches


@dataclass(frozen=True)
class Schedule:
    """`graph` is the one that was given, with copies added so that each result has a buffer of its own."""

    graph: Graph
    launches: list[Launch]
    aliases: BufferAliases


@tracing.span(Kind.COMPILE, "schedule")
def schedule(graph: Graph) -> Schedule:
    graph = _separate_results(graph)
    fusion, paths = fuse(graph), branch_paths(graph)
    launches: list[Launch] = []
    for node in graph.nodes:
        if node not in fusion.stored or isinstance(node.op, Leaf) or (0 in node.shape and not _is_host(node)):
            continue
        own = [Launch(None, (node, *node.inputs), node.sources)] if _is_host(node) else lower(node, fusion)
        launches += [replace(launch, path=paths.get(node, ()) + launch.path) for launch in own]
    launches, homes = order_launches(graph, launches)
    for target, value in graph.updates.items():
        if homes.get(value) is not target and 0 not in target.shape:
            copy = KernelWriter(target, Fusion({value}, {})).pointwise(value)
            launches.append(replace(copy, sources=value.sources))
    places = {
        x: Alias(whole, place)
        for whole in fusion.piecewise
        for x, place in pieces_of(whole)
        if x in fusion.destinations
    }
    names = {name: at.within(places[at.node]) if at.node in places else at for name, at in graph.names.items()}
    return Schedule(replace(graph, names=names), launches, homes)


def _is_host(node: Node) -> bool:
    return isinstance(node.op, HostCall | Adopt)


def _separate_results(graph: Graph) -> Graph:
    """Outputs never share memory with inputs, weights or each other, even where their values are equal."""
    g = GraphBuilder()
    taken: set[Node] = set()

    def separate(node: Node) -> Node:
        if not isinstance(node.op, HostCall) and (node in taken or isinstance(node.op, Leaf | Adopt)):
            g.sources = node.sources
            node = g.add(Copy(), node)
        taken.add(node)
        return node

    updates = {target: separate(value) for target, value in graph.updates.items()}
    outputs = [separate(node) for node in graph.outputs]
    return replace(graph, nodes=graph.nodes + g.nodes, outputs=outputs, updates=updates)
