"""Lowers ONNX's operators on sequences."""

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.sequences import (
    Listed,
    Pieces,
    TensorSequence,
    chained,
    concatenated,
    item_at,
    length_of,
    stacked,
)
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType

# A split into more pieces than this is kept as one tensor, since each piece would be a node.
MAX_LISTED = 256


@lowers("SequenceEmpty")
def empty(g: OnnxLowering, *, dtype: int = 1) -> list[TensorSequence]:
    return [Listed(())]


@lowers("SequenceConstruct")
def construct(g: OnnxLowering, *items: Node) -> list[TensorSequence]:
    return [Listed(items)]


@lowers("SplitToSequence")
def split_to_sequence(
    g: OnnxLowering, x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[TensorSequence]:
    """Split `x` into the lengths `split`, or if that is one number, into parts of that length and a shorter last."""
    axis = axis_in(axis, x.rank)
    if split is None:
        return [Pieces(x, axis, keeps_axis=bool(keepdims))]
    if split.rank == 0:
        (length,) = g.sizes(split)
        g.require_valid(length - 1, "its pieces are empty")
        return [Pieces(x, axis, length, keeps_axis=True)]
    (count,) = split.shape
    if not isinstance(count, int) or count > MAX_LISTED:
        vector = g.cast(split, DType.I64)
        (total,) = g.sizes(g.reduce("sum", vector, [0]))
        g.require_equal(total, x.shape[axis])
        return [Pieces(x, axis, vector, keeps_axis=True)]
    lengths = g.sizes(split)
    g.require_equal(sum(lengths), x.shape[axis])
    return [Listed(tuple(g.slice(x, axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)))]


@lowers("SequenceAt")
def sequence_at(g: OnnxLowering, sequence: TensorSequence, position: Node) -> Node:
    return item_at(g, sequence, *g.sizes(position))


@lowers("SequenceLength")
def sequence_length(g: OnnxLowering, sequence: TensorSequence) -> Node:
    return g.scalar(length_of(sequence), DType.I64)


@lowers("SequenceInsert")
def insert(g: OnnxLowering, sequence: TensorSequence, x: Node, position: Node | None = None) -> list[TensorSequence]:
    if position is None and not _is_short(sequence):
        return [chained(g, sequence, Listed((x,)))]
    items = _items(g, sequence)
    (at,) = g.integers(position) if position else [len(items)]
    if abs(at) > len(items):
        raise ValueError("the position is outside the sequence")
    items.insert(at, x)
    return [Listed(tuple(items))]


@lowers("SequenceErase")
def erase(g: OnnxLowering, sequence: TensorSequence, position: Node | None = None) -> list[TensorSequence]:
    items = _items(g, sequence)
    (at,) = g.integers(position) if position else [-1]
    del items[at]
    return [Listed(tuple(items))]


@lowers("ConcatFromSequence")
def concatenate(g: OnnxLowering, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Node:
    if sequence == Listed(()):
        raise ValueError("the sequence is empty")
    return stacked(g, sequence, axis) if new_axis else concatenated(g, sequence, axis)


def _is_short(sequence: TensorSequence) -> bool:
    count: Size | None = length_of(sequence) if isinstance(sequence, Listed | Pieces) else None
    return isinstance(count, int) and count <= MAX_LISTED


def _items(g: OnnxLowering, sequence: TensorSequence) -> list[Node]:
    """List a sequence's tensors, specializing its length."""
    count = g.specialize(length_of(sequence))
    if count > MAX_LISTED and not isinstance(sequence, Listed):
        raise Unsupported(f"it changes the middle of a sequence of more than {MAX_LISTED} tensors")
    return [item_at(g, sequence, n) for n in range(count)]
