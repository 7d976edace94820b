"""Orders independent steps so that few bytes are live at once."""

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

# The greedy order looks at this many of the steps that could run next, which keeps it linear.
MAX_CHOICES = 32


def order_launches(graph: Graph, launches: list[Launch]) -> tuple[list[Launch], BufferAliases]:
    """The order with the lowest peak among a few, with what it computes in place. Ties go to the model's own."""
    steps = _Steps(graph, launches)
    orders = dict.fromkeys((tuple(range(len(launches))), steps.greedy(), steps.depth_first()))
    schedules = (compute_in_place(graph, [launches[n] for n in order]) for order in orders)
    return min(schedules, key=lambda schedule: _peak(graph, *schedule))


def _bytes(node: Node) -> int:
    return 0 if isinstance(node.op, Leaf | Adopt | HostCall) else typical(node.type.nbytes)


def _peak(graph: Graph, launches: list[Launch], homes: BufferAliases) -> int:
    lifetimes: dict[Node, tuple[int, int]] = {}
    for n, launch in enumerate(launches):
        for node in (homes.get(node, node) for node in (launch.buffers[0], *launch.reads)):
            lifetimes[node] = lifetimes.get(node, (n,))[0], n + 1
    outputs = {homes.get(node, node) for node in graph.outputs}
    return peak_live_bytes((*live, _bytes(node)) for node, live in lifetimes.items() if node not in outputs)


class _Steps:
    def __init__(self, graph: Graph, launches: list[Launch]) -> None:
        self.launches, outputs = launches, set(graph.outputs)
        self.sizes = {node: _bytes(node) * (node not in outputs) for x in launches for node in (x.buffers[0], *x.reads)}
        self.needs: list[set[int]] = [set() for _ in launches]
        writer: dict[Node, int] = {}
        updating = {*graph.updates, *graph.updates.values()}
        updates = []
        for n, launch in enumerate(launches):
            self.needs[n].update(writer[node] for node in (launch.buffers[0], *launch.reads) if node in writer)
            writer[launch.buffers[0]] = n
            if updating and any(node in updating or isinstance(node.op, Scatter) for node in launch.buffers):
                updates.append(n)
        # Updates keep their order, so that they stay in place.
        for before, after in itertools.pairwise(updates):
            self.needs[after].add(before)
        # Nothing crosses a host step, which keeps the clusters whole and random numbers in their order.
        self.stretch = list(
            itertools.accumulate(
                int(n > 0 and None in (x.kernel, launches[n - 1].kernel)) for n, x in enumerate(launches)
            )
        )

    def greedy(self) -> tuple[int, ...]:
        """Always the step that adds the fewest live bytes."""
        unread = Counter(node for launch in self.launches for node in set(launch.reads))
        waiting, followers = [len(needs) for needs in self.needs], defaultdict(list)
        for n, needs in enumerate(self.needs):
            for before in needs:
                followers[before].append(n)
        ready, begun, order = [n for n, count in enumerate(waiting) if not count], set[Node](), []

        def growth(n: int) -> tuple[int, int]:
            result, reads = self.launches[n].buffers[0], set(self.launches[n].reads)
            return self.stretch[n], self.sizes[result] * (result not in begun) - sum(
                self.sizes[x] for x in reads if unread[x] == 1
            )

        while ready:
            order.append(n := min(ready[:MAX_CHOICES], key=growth))
            ready.remove(n)
            begun.add(self.launches[n].buffers[0])
            unread.subtract(set(self.launches[n].reads))
            for after in followers[n]:
                waiting[after] -= 1
                if not waiting[after]:
                    bisect.insort(ready, after)
        return tuple(order)

    def depth_first(self) -> tuple[int, ...]:
        """Each operand is finished before the next is begun, first the one that needs most beyond its own result."""
        peaks: list[int] = []
        operands: list[list[int]] = []
        kept = [self.sizes[launch.buffers[0]] for launch in self.launches]
        for n, needs in enumerate(self.needs):
            operands.append(sorted(needs, key=lambda m: (kept[m] - peaks[m], m)))
            held = list(itertools.accumulate((kept[m] for m in operands[n]), initial=0))
            peaks.append(
                max([held[-1] + kept[n], *(under + peaks[m] for under, m in zip(held, operands[n], strict=False))])
            )
        order: dict[int, None] = {}
        used = set().union(*self.needs)
        trail: list[tuple[int, Iterator[int]]] = [
            (n, iter(operands[n])) for n in reversed(range(len(kept))) if n not in used
        ]
        while trail:
            n, rest = trail[-1]
            if (operand := next((m for m in rest if m not in order), None)) is None:
                order[trail.pop()[0]] = None
            else:
                trail.append((operand, iter(operands[operand])))
        return tuple(sorted(order, key=self.stretch.__getitem__))
