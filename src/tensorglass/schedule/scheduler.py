"""From a graph to an ordered list of launches, and which values share a buffer."""

from dataclasses import dataclass, replace

from tensorglass.ir.branches import branch_paths
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, Choice, HostCall, Leaf, Scatter
from tensorglass.ir.pointwise import Copy
from tensorglass.schedule.fusion import Fusion, fuse
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.lowering import KernelWriter, Launch, lower
from tensorglass.schedule.terms import Fold, Load


@dataclass(frozen=True)
class Schedule:
    """`graph` is the one that was given, with copies added so that each result has a buffer of its own."""

    graph: Graph
    launches: list[Launch]
    # For a value that is computed in place, the node whose buffer it takes over.
    homes: dict[Node, Node]


def schedule(graph: Graph) -> Schedule:
    graph = _separate_results(graph)
    fusion, paths = fuse(graph), branch_paths(graph)
    launches: list[Launch] = []
    for node in graph.nodes:
        if node not in fusion.stored or isinstance(node.op, Leaf) or (0 in node.shape and not _is_host(node)):
            continue
        own = [Launch(None, (node, *node.inputs), node.sources)] if _is_host(node) else lower(node, fusion)
        launches += [replace(launch, path=paths.get(node, ()) + launch.path) for launch in own]
    launches, homes = _compute_in_place(graph, launches)
    for target, value in graph.updates.items():
        if homes.get(value) is not target and 0 not in target.shape:
            copy = KernelWriter(target, Fusion({value}, {})).pointwise(value)
            launches.append(replace(copy, sources=value.sources))
    return Schedule(graph, launches, homes)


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


def _compute_in_place(graph: Graph, launches: list[Launch]) -> tuple[list[Launch], dict[Node, Node]]:
    """Undo what tracing made functional: an update overwrites its target, and a scatter its table, if dead by then."""
    last_read = {node: n for n, launch in enumerate(launches) for node in (*launch.buffers[1:], *dict(launch.path))}
    targets = {value: target for target, value in graph.updates.items() if not isinstance(value.op, Choice)}
    results = set(graph.results())
    for value, target in list(targets.items()):
        while isinstance(value.op, Scatter) and isinstance((value := value.inputs[0]).op, Scatter):
            if value not in results:
                targets[value] = target
    homes: dict[Node, Node] = {}
    tenants: dict[Node, Node] = {}
    kept = []
    for n, launch in enumerate(launches):
        node = launch.buffers[0]
        if launch.kernel is not None and (n == 0 or launches[n - 1].buffers[0] is not node):
            home = targets.get(node)
            if home is None and isinstance(node.op, Scatter) and _is_copy(launch):
                table = launch.buffers[1]
                home = homes.get(table, table)
                home = None if isinstance(home.op, Leaf | Adopt) or table in results else home
            old = tenants.get(home, home) if home else None
            if home and old and last_read.get(old, -1) <= n and _can_overwrite(launch, old):
                homes[node], tenants[home] = home, node
                if _is_copy(launch) and launch.buffers[1] is old:
                    continue
        kept.append(launch)
    return kept, homes


def _can_overwrite(launch: Launch, old: Node) -> bool:
    """Whether the kernel reads `old` only at the element that it is about to write."""
    if old not in launch.buffers:
        return True
    if not isinstance(launch.kernel, LoopKernel):
        return False
    store, number = launch.kernel.store, launch.buffers.index(old)
    offsets = {term.sizes[0] for term in store.body if isinstance(term, Load) and term.buffer == number}
    return offsets == {store.offset} and not any(isinstance(term, Fold) for term in store.body)


def _is_copy(launch: Launch) -> bool:
    if not isinstance(launch.kernel, LoopKernel) or len(launch.buffers) != 2:
        return False
    store = launch.kernel.store
    same_type = launch.buffers[0].type == launch.buffers[1].type
    return same_type and store.body == (Load(store.dtype, sizes=(store.offset,), buffer=1),)
