"""Lets a step overwrite a value that nothing reads after it."""

from collections import Counter

from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, Leaf, Scatter
from tensorglass.schedule.kernels import LoopKernel, MatMulKernel
from tensorglass.schedule.lowering import Launch
from tensorglass.schedule.terms import Load, Reduction

# For a value that is computed in place, the node whose buffer it takes over.
BufferAliases = dict[Node, Node]


def compute_in_place(graph: Graph, launches: list[Launch]) -> tuple[list[Launch], BufferAliases]:
    """An update takes over its target, as it did before tracing, and any other value takes over an operand."""
    last_read = {node: n for n, launch in enumerate(launches) for node in launch.reads}
    results = set(graph.results())
    targets = _update_targets(graph, results)
    writers = Counter(launch.buffers[0] for launch in launches)
    homes: BufferAliases = {}
    tenants: dict[Node, Node] = {}
    kept, begun = [], set()
    for n, launch in enumerate(launches):
        node = launch.buffers[0]
        # Where several kernels write one value, a later one might need what an earlier one overwrote.
        if launch.kernel is not None and node not in begun and (writers[node] == 1 or isinstance(node.op, Scatter)):
            spare = (homes.get(x, x) for x in launch.buffers[1:] if x.type == node.type and x not in results)
            options = [targets[node]] if node in targets else [x for x in spare if not isinstance(x.op, Leaf | Adopt)]
            for home in options:
                old = tenants.get(home, home)
                if last_read.get(old, -1) <= n and _can_overwrite(launch, old):
                    homes[node], tenants[home] = home, node
                    break
        if node in begun or not (
            _is_copy(launch) and homes.get(node) is homes.get(launch.buffers[1], launch.buffers[1])
        ):
            kept.append(launch)
        begun.add(node)
    return kept, homes


def _update_targets(graph: Graph, results: set[Node]) -> dict[Node, Node]:
    """Each update's target, and that of the scatters that lead up to it."""
    targets = {value: target for target, value in graph.updates.items()}
    for value, target in list(targets.items()):
        while isinstance(value.op, Scatter) and isinstance((value := value.inputs[0]).op, Scatter):
            if value not in results:
                targets[value] = target
    return targets


def _can_overwrite(launch: Launch, old: Node) -> bool:
    """Whether the kernel reads `old` only at the element that it writes, or else before it writes to that row."""
    if old not in launch.buffers:
        return True
    kernel, number = launch.kernel, launch.buffers.index(old)
    if not isinstance(kernel, LoopKernel | MatMulKernel):
        return False
    if isinstance(kernel, MatMulKernel) and number in (kernel.a.buffer, kernel.b.buffer):
        return False
    for term, free in zip(kernel.store.body, kernel.store.body.free_axes(), strict=True):
        # A fold along the row runs first, unless it is inside another fold.
        if isinstance(term, Reduction) and term.axis == kernel.column and not free <= {kernel.row}:
            return False
    offsets = {term.sizes[0] for term in kernel.store.body if isinstance(term, Load) and term.buffer == number}
    return offsets == {kernel.store.offset}


def _is_copy(launch: Launch) -> bool:
    if not isinstance(launch.kernel, LoopKernel) or len(launch.buffers) != 2:
        return False
    store = launch.kernel.store
    same_type = launch.buffers[0].type == launch.buffers[1].type
    return same_type and store.body == (Load(store.dtype, sizes=(store.offset,), buffer=1),)
