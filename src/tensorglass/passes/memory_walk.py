"""Predicts which tensors a kernel will load to compute a pointwise expression, and at which strides."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Index, flatten
from tensorglass.ir.operators import Full, Iota, ViewOp
from tensorglass.ir.pointwise import Copy, Elementwise
from tensorglass.ir.sizes import Axis, Size, axes_in, product, stride_along, typical
from tensorglass.ir.strides import is_small_stride

# An expression is followed for this many nodes, which bounds the time that a long chain of them takes to compile.
MAX_VISITED_NODES = 48


@dataclass(frozen=True)
class MemoryWalk:
    """The offsets of an expression's loads, of which the one that reads the most elements is first."""

    offsets: tuple[Size, ...]

    def stride(self, axis: Axis) -> int:
        """Estimate the first load's stride along `axis`, as a distance. It is 0 if that is uneven."""
        return abs(typical(stride_along(self.offsets[0], axis) or 0))

    def is_even(self, axes: Sequence[Axis]) -> bool:
        """Tell whether every load has a constant stride along each of `axes`."""
        return all(stride_along(offset, axis) is not None for offset in self.offsets for axis in axes)

    def in_memory_order(self, axes: Sequence[Axis]) -> list[Axis]:
        """Sort `axes` by the first load's stride, the longest first. Those that have none are outermost."""
        return sorted(axes, key=lambda axis: (self.stride(axis) != 0, -self.stride(axis)))

    def has_mixed_layouts(self, axes: Sequence[Axis]) -> bool:
        """Tell whether two loads vary along all of `axes`, and no loop order suits both, as in `x + x.t()`."""
        whole = [offset for offset in self.offsets if axes_in(offset) >= set(axes)]
        near = [{axis for axis in axes if is_small_stride(stride_along(offset, axis))} for offset in whole]
        return bool(near) and all(near) and not set.intersection(*near)


class WalkFinder:
    """Follows the views and pointwise operators of one graph, as far as fusion is likely to."""

    def __init__(self, graph: Graph) -> None:
        self._users = graph.users()

    def walk(self, x: Node, index: Index) -> MemoryWalk:
        """Find the loads that compute `x` at `index`. If there is none, the walk has the one offset 0."""
        offsets: dict[Size, None] = {}  # An ordered set.
        pending = [(x, index)]
        seen = set()
        while pending:
            node, at = read = pending.pop()
            if read in seen or isinstance(node.op, Full | Iota):
                continue
            seen.add(read)
            if isinstance(node.op, ViewOp) and not node.op.nests_too_deeply(node.base.type, at):
                pending.append((node.base, node.op.source_index(at)))
            elif self._is_fused(node) and len(seen) < MAX_VISITED_NODES:
                pending += [(operand, at) for operand in reversed(node.inputs)]
            else:
                offsets[flatten(at, node.shape)] = None
        return MemoryWalk(tuple(sorted(offsets, key=_elements_reached, reverse=True)) or (0,))

    def _is_fused(self, node: Node) -> bool:
        op = node.op
        return (
            isinstance(op, Elementwise) and not isinstance(op, Copy) and (op.cost == 1 or len(self._users[node]) == 1)
        )


def _elements_reached(offset: Size) -> int:
    return typical(product(axis.extent for axis in axes_in(offset)))
