"""A graph builder that records what it assumes about symbolic sizes as shape guards."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from tensorglass.ir.branches import BranchPath
from tensorglass.ir.builder import GraphBuilder, replaced
from tensorglass.ir.control import CheckSize, Effect, ReadSize, is_late
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Full, Reduce, ViewOp
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import LateSymbol, Size, at_least, maximum, minimum, typical, variables
from tensorglass.ir.types import DType

# The hint of a late size that no call has shown. It is large enough for kernels to be tiled and shared among threads.
GUESSED_LATE_SIZE = 128
# Exporters repeat a mask's last few operators for each of its uses.
MAX_COMPARED_DEPTH = 6


class Unsupported(Exception):
    """Raised when an operation has no native code. The message is the reason that the report gives."""


@dataclass(frozen=True)
class Checkpoint:
    """How far a builder had come when an attempt began."""

    node_count: int
    shape_guards: dict[Size, str]


class SizedBuilder(GraphBuilder):
    """A graph builder that decides broadcasting by the example's sizes, and collects shape guards for each call.

    `shape_guards` maps each size expression that must not be negative to the message for a call where it is. A guard
    on a late size is a `CheckSize` node instead. Without `has_control`, the target runs no loops and no late sizes.
    """

    def __init__(self, has_control: bool = False) -> None:
        super().__init__()
        self.has_control = has_control
        self.shape_guards: dict[Size, str] = {}
        self.label = ""  # The model's name for the current operation, after which its late sizes are named.
        self.path: BranchPath = ()  # The branches that the next node is in.
        self.loops: list[tuple[Node, Size]] = []  # The head and the iteration's number of each loop that it is in.
        self.guessed: set[LateSymbol] = set()  # The late sizes whose hints say nothing of which sizes are equal.
        self._checks: dict[tuple[Size, BranchPath], Node] = {}
        self._reads: dict[Hashable, Node] = {}
        self._name_counts: Counter[str] = Counter()

    # Shape guards

    def require(self, size: Size, otherwise: str) -> None:
        """Add a shape guard that refuses, with the message `otherwise`, any call that makes `size` negative.

        Tracing may have assumed that no call does.
        """
        if at_least(size, 0):
            return
        if is_late(size):
            self.check(size, otherwise)
        else:
            self.shape_guards.setdefault(size, f"{otherwise}, in {self.sources[0]}")

    def check(self, size: Size, otherwise: str) -> None:
        """Have the call end here if `size` is negative, unless an earlier check has seen to that."""
        if all((size, self.path[:depth]) not in self._checks for depth in range(len(self.path) + 1)):
            op = CheckSize(tuple(value for _, value in self.path), size, f"{otherwise}, in {self.sources[0]}")
            self._checks[size, self.path] = self.add(op, *(condition for condition, _ in self.path))

    def may_be_equal(self, size: Size, other: Size) -> bool:
        """Tell whether two sizes are equal in the example, or differ there only by a guess."""
        return typical(size) == typical(other) or self.is_guessed(size - other)

    def is_guessed(self, size: Size) -> bool:
        return not self.guessed.isdisjoint(variables(size))

    # Late sizes

    def read_size(self, x: Node, bound: Size | None = None) -> Size:
        """Take the one element of the integer tensor `x`, which is from 0 to `bound`, as a size."""
        return self.late_symbol(x, bound).expr

    def late_symbol(
        self, x: Node, bound: Size | None = None, hint: int | None = None, low: int = 0, guess: int = GUESSED_LATE_SIZE
    ) -> LateSymbol:
        """Give the symbol for the one element of `x`. Tensors that are computed alike get the same one.

        `hint` is its value in the example, and `guess` stands in for that if it is not known.
        """
        self.require_control("a size depends on the data")
        key = _structure(x, MAX_COMPARED_DEPTH)
        if key not in self._reads:
            if bound is not None:
                guess = max(min(typical(bound), guess), 1)
            symbol = LateSymbol(self.unique_name(), low, guess if hint is None else hint, bound)
            if hint is None:
                self.guessed.add(symbol)
            self._reads[key] = self.add(ReadSize(symbol), self.cast(self.reshape(x, ()), DType.I64))
        op = self._reads[key].op
        assert isinstance(op, ReadSize)
        return op.symbol

    def require_control(self, reason: str) -> None:
        """Raise `Unsupported(reason)` unless the target runs loops and late sizes."""
        if not self.has_control:
            raise Unsupported(reason)

    def unique_name(self) -> str:
        """Take a name for a late size or a loop variable of the current operation."""
        name = self.next_name()
        self._name_counts[self.label] += 1
        return name

    def next_name(self) -> str:
        return f"{self.label}#{self._name_counts[self.label]}"

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(len(self.nodes), dict(self.shape_guards))

    def undo_effects(self, since: Checkpoint) -> None:
        """Take back the guards, checks and loops of an attempt that is given up. Its other nodes stay, unused."""
        self.remove([node for node in self.nodes[since.node_count :] if isinstance(node.op, Effect)])
        self.shape_guards = dict(since.shape_guards)

    def remove(self, nodes: Collection[Node]) -> None:
        """Take back nodes that nothing uses, so that a later request builds them again."""
        removed = set(nodes)
        self.nodes[:] = [node for node in self.nodes if node not in removed]
        self._checks = {key: node for key, node in self._checks.items() if node not in removed}
        self._reads = {key: node for key, node in self._reads.items() if node not in removed}

    # Broadcasting

    def conform(self, x: Node, shape: Shape) -> Node:
        """Give `x` the trailing sizes of `shape` wherever the two may be equal, and guard that they are.

        A frontend may spell one size in two ways, since it knows things that we don't.
        """
        sizes = list(x.shape)
        for axis, wanted in zip(range(x.rank - 1, -1, -1), reversed(shape), strict=False):
            if sizes[axis] != wanted and self.may_be_equal(sizes[axis], wanted):
                for difference in (sizes[axis] - wanted, wanted - sizes[axis]):
                    self.require(difference, "two dimensions that must be equal are not")
                sizes[axis] = wanted
        return x if tuple(sizes) == x.shape else self.view(x, tuple(sizes), identity(tuple(sizes)))

    def common_shape(self, *shapes: Shape) -> Shape:
        """Compute the shape that `shapes` broadcast to, going by the example's sizes."""

        def priority(size: Size) -> tuple[bool, bool, int]:
            return typical(size) != 1, not self.is_guessed(size), typical(size)

        reversed_shape = []
        for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
            reversed_shape.append(max([size for size in sizes if size != 1] or [1], key=priority))
        return tuple(reversed_shape[::-1])

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        shape = self.common_shape(*(x.shape for x in operands if isinstance(x, Node)))
        return super().apply(op, *(self.broadcast(x, shape) if isinstance(x, Node) else x for x in operands))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x

        def is_repeated(size: Size, wanted: Size) -> bool:
            """A size that is 1 in the example, where the other is not, was traced as a broadcast."""
            if self.is_guessed(size) and self.is_guessed(wanted):
                return False
            return size == 1 or typical(size) == 1 != typical(wanted) or not self.may_be_equal(size, wanted)

        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=False)
        source_shape = tuple(1 if is_repeated(size, wanted) else wanted for size, wanted in pairs)
        return super().broadcast(self.conform(x, source_shape), shape)

    def stretch(self, x: Node, shape: Shape, is_open: Callable[[Size], bool]) -> Node:
        """Broadcast each extent of `x` that `is_open`, and let the running code see whether it is 1 or `shape`'s."""
        for axis, (extent, wanted) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
            if is_open(extent) and extent != wanted:
                mismatch = minimum(maximum(extent - wanted, wanted - extent), maximum(extent - 1, 1 - extent))
                self.require(-mismatch, "two dimensions do not broadcast")
                stretched = replaced(x.shape, axis, wanted)
                index = identity(stretched)
                x = self.view(x, stretched, replaced(index, axis, minimum(index[axis], extent - 1)))
        return x

    def concat(self, pieces: Sequence[Node], axis: int) -> Node:
        conformed = [self.conform(x, replaced(pieces[0].shape, axis, x.shape[axis])) for x in pieces]
        return super().concat(conformed, axis)


def at_least_1d(g: SizedBuilder, x: Node) -> Node:
    return x if x.rank else g.reshape(x, (1,))


def _structure(x: Node, depth: int) -> Hashable:
    """Describe how `x` is computed, to the given depth. Nodes with equal descriptions have equal values."""
    if depth and isinstance(x.op, ViewOp | Elementwise | Reduce | Full):
        return (x.op, *(_structure(operand, depth - 1) for operand in x.inputs))
    return x
