"""A graph builder that records what it assumes about symbolic sizes as shape guards."""

from collections.abc import Sequence
from itertools import zip_longest

from tensorglass.ir.builder import GraphBuilder, replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Size, at_least, typical


class Unsupported(Exception):
    """Raised when an operation has no native code. The message is the reason that the report gives."""


class SizedBuilder(GraphBuilder):
    """A graph builder that decides broadcasting by the example's sizes, and collects shape guards for each call.

    `shape_guards` maps each size expression that must not be negative to the message for a call where it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shape_guards: dict[Size, str] = {}

    def require(self, size: Size, otherwise: str) -> None:
        """Add a shape guard that refuses, with the message `otherwise`, any call that makes `size` negative.

        Tracing may have assumed that no call does.
        """
        if not at_least(size, 0):
            self.shape_guards.setdefault(size, f"{otherwise}, in {self.sources[0]}")

    def conform(self, x: Node, shape: Shape) -> Node:
        """Give `x` the trailing sizes of `shape` wherever the two are equal in the example, and guard that they are.

        A frontend may spell one size in two ways, since it knows things that we don't.
        """
        sizes = list(x.shape)
        for axis, wanted in zip(range(x.rank - 1, -1, -1), reversed(shape), strict=False):
            if sizes[axis] != wanted and typical(sizes[axis]) == typical(wanted):
                for difference in (sizes[axis] - wanted, wanted - sizes[axis]):
                    self.require(difference, "two dimensions that must be equal are not")
                sizes[axis] = wanted
        return x if tuple(sizes) == x.shape else self.view(x, tuple(sizes), identity(tuple(sizes)))

    def common_shape(self, *shapes: Shape) -> Shape:
        """Compute the shape that `shapes` broadcast to, going by the example's sizes."""
        reversed_shape = []
        for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
            candidates = [size for size in sizes if size != 1] or [1]
            reversed_shape.append(max(candidates, key=lambda size: (typical(size) != 1, typical(size))))
        return tuple(reversed_shape[::-1])

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        shape = self.common_shape(*(x.shape for x in operands if isinstance(x, Node)))
        return super().apply(op, *(self.broadcast(x, shape) if isinstance(x, Node) else x for x in operands))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=False)
        # A size that is 1 in the example, where the other is not, was traced as a broadcast.
        source_shape = tuple(1 if size == 1 or typical(size) != typical(wanted) else wanted for size, wanted in pairs)
        return super().broadcast(self.conform(x, source_shape), shape)

    def concat(self, pieces: Sequence[Node], axis: int) -> Node:
        conformed = [self.conform(x, replaced(pieces[0].shape, axis, x.shape[axis])) for x in pieces]
        return super().concat(conformed, axis)


def at_least_1d(g: SizedBuilder, x: Node) -> Node:
    return x if x.rank else g.reshape(x, (1,))
