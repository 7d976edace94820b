"""A graph builder that notes what it assumes of symbolic sizes."""

from collections.abc import Sequence
from itertools import zip_longest

from tensorglass.ir.builder import GraphBuilder, replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Size, at_least, typical


class Unsupported(Exception):
    """No native code does this. The message is the reason that the report gives."""


class SizedBuilder(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.shape_guards: dict[Size, str] = {}

    def require(self, margin: Size, otherwise: str) -> None:
        """Refuse the calls whose sizes make `margin` negative. Tracing may have assumed that none does."""
        if not at_least(margin, 0):
            self.shape_guards.setdefault(margin, f"{otherwise}, in {self.sources[0]}")

    def conform(self, x: Node, shape: Shape) -> Node:
        """Give `x` the sizes at the end of `shape` wherever the example's are equal, and have each call check that.

        A frontend may spell one size in two ways, since it knows things that we don't.
        """
        sizes = list(x.shape)
        for axis, wanted in zip(range(x.rank - 1, -1, -1), reversed(shape), strict=False):
            if sizes[axis] != wanted and typical(sizes[axis]) == typical(wanted):
                for margin in (sizes[axis] - wanted, wanted - sizes[axis]):
                    self.require(margin, "two dimensions that must be equal are not")
                sizes[axis] = wanted
        return x if tuple(sizes) == x.shape else self.view(x, tuple(sizes), identity(tuple(sizes)))

    def common_shape(self, *shapes: Shape) -> Shape:
        """What they broadcast to, going by the example's sizes."""
        columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        rivals = ([size for size in column if size != 1] or [1] for column in columns)
        return tuple(max(sizes, key=lambda size: (typical(size) != 1, typical(size))) for sizes in rivals)[::-1]

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        shape = self.common_shape(*(x.shape for x in operands if isinstance(x, Node)))
        return super().apply(op, *(self.broadcast(x, shape) if isinstance(x, Node) else x for x in operands))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=False)
        # A size that is 1 in the example, where the other is not, was traced as a broadcast.
        spread = tuple(1 if size == 1 or typical(size) != typical(wanted) else wanted for size, wanted in pairs)
        return super().broadcast(self.conform(x, spread), shape)

    def concat(self, pieces: Sequence[Node], axis: int) -> Node:
        return super().concat([self.conform(x, replaced(pieces[0].shape, axis, x.shape[axis])) for x in pieces], axis)


def at_least_1d(g: SizedBuilder, x: Node) -> Node:
    return x if x.rank else g.reshape(x, (1,))
