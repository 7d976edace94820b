"""Orders independent launches so that the peak of live memory is low."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, HostCall, Leaf, Scatter
from tensorglass.ir.sizes import typical
from tensorglass.memory.planner import peak_live_bytes
from tensorglass.schedule.in_place import BufferAliases, compute_in_place
from tensorglass.schedule.lowering import Launch

# The greedy order looks at this many of the launches that could run next, which keeps it linear.
MAX_CHOICES = 32


def order_launches(graph: Graph, launches: list[Launch]) -> tuple[list[Launch], BufferAliases]:
    """Reorder `launches` for the lowest peak memory, and return them with their in-place buffer aliases.

    Three orders are tried: the model's own, which wins ties, a greedy one and a depth-first one.
    """
    dependencies = _LaunchDependencies(graph, launches)
    original_order = tuple(range(len(launches)))
    orders = dict.fromkeys((original_order, dependencies.greedy_order(), dependencies.depth_first_order()))
    schedules = (compute_in_place(graph, [launches[n] for n in order]) for order in orders)
    return min(schedules, key=lambda schedule: _peak_bytes(graph, *schedule))


def _arena_bytes(node: Node) -> int:
    """Return the typical size of a node's buffer, or 0 if its memory comes from outside the arena."""
    return 0 if isinstance(node.op, Leaf | Adopt | HostCall) else typical(node.type.nbytes)


def _used_nodes(launch: Launch) -> tuple[Node, ...]:
    return (launch.buffers[0], *launch.reads)


def _peak_bytes(graph: Graph, launches: list[Launch], aliases: BufferAliases) -> int:
    """Return the most bytes of intermediate values that are live at once when `launches` run in this order."""
    first_use: dict[Node, int] = {}
    last_use: dict[Node, int] = {}
    for n, launch in enumerate(launches):
        for node in _used_nodes(launch):
            owner = aliases.get(node, node)
            first_use.setdefault(owner, n)
            last_use[owner] = n
    outputs = {aliases.get(node, node) for node in graph.outputs}
    intermediates = [node for node in first_use if node not in outputs]
    return peak_live_bytes((first_use[node], last_use[node] + 1, _arena_bytes(node)) for node in intermediates)


def _find_predecessors(graph: Graph, launches: list[Launch]) -> list[set[int]]:
    """For each launch, find the positions of the launches that must run before it."""
    predecessors: list[set[int]] = []
    last_writer: dict[Node, int] = {}
    update_nodes = {*graph.updates, *graph.updates.values()}
    update_launches = []
    for n, launch in enumerate(launches):
        predecessors.append({last_writer[node] for node in _used_nodes(launch) if node in last_writer})
        last_writer[launch.buffers[0]] = n
        if update_nodes and any(node in update_nodes or isinstance(node.op, Scatter) for node in launch.buffers):
            update_launches.append(n)
    # Updates keep their order, so that they stay in place.
    for before, after in itertools.pairwise(update_launches):
        predecessors[after].add(before)
    return predecessors


def _number_segments(launches: list[Launch]) -> list[int]:
    """Give each launch the number of its segment, which is a host step, a marker, or the kernels between two."""
    segments = []
    segment = 0
    for n, launch in enumerate(launches):
        if n > 0 and (launch.kernel is None or launches[n - 1].kernel is None):
            segment += 1
        segments.append(segment)
    return segments


class _LaunchDependencies:
    """The dependency graph of a list of launches, which gives topological orders of their positions in that list."""

    def __init__(self, graph: Graph, launches: list[Launch]) -> None:
        self.launches = launches
        self.predecessors = _find_predecessors(graph, launches)
        # Nothing moves across a host step or a marker, so clusters and loops stay whole and random numbers in order.
        self.segments = _number_segments(launches)
        outputs = set(graph.outputs)
        self.sizes: dict[Node, int] = {}
        for launch in launches:
            for node in _used_nodes(launch):
                self.sizes[node] = 0 if node in outputs else _arena_bytes(node)

    def greedy_order(self) -> tuple[int, ...]:
        """Order the launches by always running the ready one that adds the fewest live bytes."""
        readers_left = Counter(node for launch in self.launches for node in set(launch.reads))
        predecessors_left = [len(predecessors) for predecessors in self.predecessors]
        successors = defaultdict(list)
        for n, predecessors in enumerate(self.predecessors):
            for before in predecessors:
                successors[before].append(n)
        ready = [n for n, count in enumerate(predecessors_left) if not count]
        written: set[Node] = set()
        order = []

        def cost(n: int) -> tuple[int, int]:
            launch = self.launches[n]
            result = launch.buffers[0]
            allocated = 0 if result in written else self.sizes[result]
            freed = sum(self.sizes[node] for node in set(launch.reads) if readers_left[node] == 1)
            return self.segments[n], allocated - freed

        while ready:
            n = min(ready[:MAX_CHOICES], key=cost)
            order.append(n)
            ready.remove(n)
            written.add(self.launches[n].buffers[0])
            readers_left.subtract(set(self.launches[n].reads))
            for after in successors[n]:
                predecessors_left[after] -= 1
                if not predecessors_left[after]:
                    bisect.insort(ready, after)
        return tuple(order)

    def depth_first_order(self) -> tuple[int, ...]:
        """Order the launches by a post-order walk, so that each operand is finished before the next is begun."""
        operands = self._sethi_ullman_operands()
        order: dict[int, None] = {}  # An ordered set.
        used = set().union(*self.predecessors)
        roots = [n for n in range(len(self.launches)) if n not in used]
        stack: list[tuple[int, Iterator[int]]] = [(n, iter(operands[n])) for n in reversed(roots)]
        while stack:
            n, remaining = stack[-1]
            operand = next((m for m in remaining if m not in order), None)
            if operand is None:
                stack.pop()
                order[n] = None
            else:
                stack.append((operand, iter(operands[operand])))
        return tuple(sorted(order, key=self.segments.__getitem__))

    def _sethi_ullman_operands(self) -> list[list[int]]:
        """Sort each launch's predecessors so that the one which needs most memory beyond its own result comes first."""
        result_bytes = [self.sizes[launch.buffers[0]] for launch in self.launches]
        peaks: list[int] = []  # For each launch, the memory needed to compute it and all that it depends on.
        operands: list[list[int]] = []
        for n, predecessors in enumerate(self.predecessors):
            operands.append(sorted(predecessors, key=lambda m: (result_bytes[m] - peaks[m], m)))
            held = 0
            peak = 0
            for m in operands[n]:
                peak = max(peak, held + peaks[m])
                held += result_bytes[m]
            peaks.append(max(peak, held + result_bytes[n]))
        return operands
