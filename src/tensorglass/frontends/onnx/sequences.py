"""ONNX's sequences of tensors. No sequence exists at run time: each is its tensors, or the pieces of one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.size_arithmetic import smaller
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Scan
from tensorglass.ir.sizes import Size, ceil_divide


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is the same in every call."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class Pieces:
    """A sequence of any length, which is `whole` cut along `axis`.

    `lengths` is the length of every piece but the last, or a vector with that of each. Without `keeps_axis` each piece
    has the length 1, and loses the axis.
    """

    whole: Node
    axis: int
    lengths: Size | Node = 1
    keeps_axis: bool = False


@dataclass(frozen=True)
class Appended:
    """A sequence that a loop carries, as one iteration sees it: only the `items` that it has appended are known."""

    items: tuple[Node, ...] = ()


TensorSequence = Listed | Pieces | Appended
_ONLY_APPENDING = "a loop of unknown length may only append one tensor to a sequence in each iteration"


def length_of(sequence: TensorSequence) -> Size:
    if isinstance(sequence, Appended):
        raise Unsupported(_ONLY_APPENDING)
    if isinstance(sequence, Listed):
        return len(sequence.items)
    lengths = sequence.lengths
    return lengths.shape[0] if isinstance(lengths, Node) else ceil_divide(sequence.whole.shape[sequence.axis], lengths)


def appended_item(sequence: object) -> Node:
    """Give the one tensor that an iteration has appended to a sequence."""
    if not isinstance(sequence, Appended) or len(sequence.items) != 1:
        raise Unsupported(_ONLY_APPENDING)
    return sequence.items[0]


def item_at(g: OnnxLowering, sequence: TensorSequence, position: Size) -> Node:
    """Take one tensor of a sequence. A negative position counts from the end."""
    count = length_of(sequence)
    position = g.from_end(position, count)
    for distance in (position, count - 1 - position):
        g.require_valid(distance, "the position is outside the sequence")
    if isinstance(sequence, Listed) and isinstance(position, int):
        return sequence.items[position]
    pieces = as_pieces(g, sequence)
    whole = pieces.whole
    axis = pieces.axis
    if isinstance(pieces.lengths, Node):
        (length,) = g.sizes(g.view(pieces.lengths, (), (position,)))
        (end,) = g.sizes(g.view(g.add(Scan("sum"), pieces.lengths), (), (position,)))
        return g.slice(whole, axis, end - length, length)
    start = position * pieces.lengths
    if pieces.keeps_axis:
        return g.slice(whole, axis, start, smaller(g, pieces.lengths, whole.shape[axis] - start))
    return g.reshape(g.slice(whole, axis, start, 1), whole.shape[:axis] + whole.shape[axis + 1 :])


def as_pieces(g: OnnxLowering, sequence: TensorSequence) -> Pieces:
    """Put a sequence's tensors, which may differ along one axis, into one."""
    if isinstance(sequence, Appended):
        raise Unsupported(_ONLY_APPENDING)
    if isinstance(sequence, Pieces):
        return sequence
    items = sequence.items
    uneven = [axis for axis, extents in enumerate(zip(*(x.shape for x in items), strict=True)) if len({*extents}) > 1]
    if len(uneven) > 1:
        raise Unsupported("the data picks among tensors that differ along several axes")
    if not uneven:
        return Pieces(_stacked(g, items, 0), 0)
    (axis,) = uneven
    return Pieces(g.concat(items, axis), axis, g.size_vector([x.shape[axis] for x in items]), keeps_axis=True)


def chained(g: OnnxLowering, first: TensorSequence, second: TensorSequence) -> TensorSequence:
    """Make the sequence of the tensors of `first` and then those of `second`."""
    if not isinstance(first, Pieces) and isinstance(second, Listed):
        return replace(first, items=first.items + second.items)
    if first == Listed(()):
        return second
    parts = [as_pieces(g, first), as_pieces(g, second)]
    axis = next((x.axis for x in parts if x.keeps_axis), None)
    if axis is None:
        return Pieces(g.concat([g.move_axis(x.whole, x.axis, 0) for x in parts], 0), 0)
    whole = g.concat([concatenated(g, x, axis) for x in parts], axis)
    return Pieces(whole, axis, g.concat([_lengths_along(g, x, axis) for x in parts], 0), keeps_axis=True)


def concatenated(g: OnnxLowering, sequence: TensorSequence, axis: int) -> Node:
    """Concatenate a sequence's tensors along one of their axes."""
    if isinstance(sequence, Listed):
        return g.concat(sequence.items, axis_in(axis, sequence.items[0].rank))
    pieces = as_pieces(g, sequence)
    axis = axis_in(axis, pieces.whole.rank - (not pieces.keeps_axis))
    if pieces.keeps_axis and axis == pieces.axis:
        return pieces.whole
    x = stacked(g, pieces, axis)
    return g.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def stacked(g: OnnxLowering, sequence: TensorSequence, axis: int) -> Node:
    """Stack a sequence's tensors, which must have one shape, along a new axis."""
    if isinstance(sequence, Listed):
        return _stacked(g, sequence.items, axis_in(axis, sequence.items[0].rank + 1))
    pieces = as_pieces(g, sequence)
    x = pieces.whole
    if pieces.keeps_axis:
        lengths = pieces.lengths
        (length,) = g.sizes(g.reduce("max", lengths, [0])) if isinstance(lengths, Node) else [lengths]
        x = g.reshape(x, (*x.shape[: pieces.axis], length_of(pieces), length, *x.shape[pieces.axis + 1 :]))
    return g.move_axis(x, pieces.axis, axis_in(axis, x.rank))


def _stacked(g: OnnxLowering, items: Sequence[Node], axis: int) -> Node:
    return g.concat([g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items], axis)


def _lengths_along(g: OnnxLowering, pieces: Pieces, axis: int) -> Node:
    """Make the vector of each piece's extent along one of its axes."""
    if isinstance(pieces.lengths, Node) and axis == pieces.axis:
        return pieces.lengths
    count, *shape = stacked(g, pieces, 0).shape
    return g.broadcast(g.size_vector([shape[axis]]), (count,))
