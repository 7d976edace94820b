"""Cuts the packing of each large weight into parts, so that neither it nor its float32 panels are ever held whole.

A packed weight is cut along its first axis, where each part is a contiguous range of bytes. What a part needs is passed
back through views, concatenations and pointwise operators, until it is a box of one of the model's weights.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorglass.ir.blocks import QuantizeBlocks
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Concat, Full, Input, ViewOp
from tensorglass.ir.pairing import PairTerms
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import interval, typical
from tensorglass.weights import sources
from tensorglass.weights.sources import Box, WeightPart, view_of_box


@dataclass(frozen=True)
class SplitGraph:
    """A graph that prepares weights, with the part that each input is and the offset at which each output goes."""

    graph: Graph
    inputs: tuple[WeightPart, ...]
    offsets: tuple[int, ...]


def split_into_parts(graph: Graph, offsets: Sequence[int]) -> SplitGraph:
    """Replace each large output of a graph that prepares weights with its parts. `offsets` place the old outputs."""
    splitter = _Splitter()
    outputs: list[Node] = []
    new_offsets = []
    for node, offset in zip(graph.outputs, offsets, strict=True):
        rest = _whole(node)[1:]
        # Terms are cut as their panels are, so that each part of the panels is still packed only once.
        packed = node.inputs[0] if isinstance(node.op, PairTerms) else node
        parts = [splitter.part(node, (span, *rest)) for span in _row_spans(packed)] if _should_split(packed) else [node]
        for part in parts:
            outputs.append(part)
            new_offsets.append(offset)
            offset += typical(part.type.nbytes)
    split = Graph(nodes=graph.nodes + splitter.g.nodes, inputs=[], outputs=outputs)
    split.nodes = split.needed_by(outputs)
    split.inputs = [node for node in split.nodes if isinstance(node.op, Input)]
    inputs = [splitter.weight_parts.get(x, (x.op.name, ())) for x in split.inputs if isinstance(x.op, Input)]
    return SplitGraph(split, tuple(inputs), tuple(new_offsets))


def _whole(node: Node) -> Box:
    return tuple((0, typical(extent)) for extent in node.shape)


def _should_split(node: Node) -> bool:
    if typical(node.type.count) <= sources.MAX_PART_ELEMENTS:
        return False
    # Each panel is quantized by itself.
    floats = node.inputs[0] if isinstance(node.op, QuantizeBlocks) else node
    return all(map(_can_compute_in_parts, _ancestors(floats)))


def _can_compute_in_parts(node: Node) -> bool:
    return isinstance(node.op, Input | Full | ViewOp | Concat | Elementwise) and node.dtype.is_float


def _ancestors(node: Node) -> set[Node]:
    """Collect `node` and all that it depends on."""
    found = {node}
    pending = [node]
    while pending:
        added = set(pending.pop().inputs) - found
        found |= added
        pending += added
    return found


def _row_spans(node: Node) -> Iterator[tuple[int, int]]:
    """Cut the first axis of `node` into ranges of at most `MAX_PART_ELEMENTS`, or else of one row.

    In a stack of experts a range holds whole experts, or lies within one. So it reads a small box, and the ranges
    share their kernels.
    """
    rows = typical(node.shape[0])
    step = max(1, sources.MAX_PART_ELEMENTS * rows // typical(node.type.count))
    stacks = [typical(x.shape[0]) for x in _ancestors(node) if isinstance(x.op, Input) and x.rank == 3]
    expert_rows = rows // math.gcd(rows, *stacks) if stacks else rows
    if expert_rows <= step:
        step -= step % expert_rows
        expert_rows = rows
    for expert in range(0, rows, expert_rows):
        for start in range(expert, expert + expert_rows, step):
            yield start, min(start + step, expert + expert_rows)


class _Splitter:
    """Builds the nodes that compute boxes of a graph's nodes."""

    def __init__(self) -> None:
        self.g = GraphBuilder()
        self.weight_parts: dict[Node, WeightPart] = {}  # For each new input, what it reads.
        self._built: dict[tuple[Node, Box], Node] = {}

    def part(self, node: Node, box: Box) -> Node:
        """Give the node that computes the part `box` of `node`."""
        if (node, box) not in self._built:
            self._built[node, box] = self._build(node, box)
        return self._built[node, box]

    def _build(self, node: Node, box: Box) -> Node:
        op = node.op
        shape = tuple(end - start for start, end in box)
        operands = []
        if isinstance(op, Input | Full):
            op = replace(op, type=replace(node.type, shape=shape))
        elif isinstance(op, ViewOp):
            op, operand_box = _view_of_part(op, node.base, box)
            operands = [self.part(node.base, operand_box)]
        elif isinstance(op, Concat):
            operands = [self.part(piece, piece_box) for piece, piece_box in _pieces_within(node, op.axis, box)]
        elif isinstance(op, PairTerms):
            (panels,) = node.inputs
            operands = [self.part(panels, (box[0], *_whole(panels)[1:]))]
        else:
            operands = [self.part(x, box) for x in node.inputs]

        self.g.sources = node.sources
        if isinstance(op, Concat):
            return self.g.concat(operands, op.axis)
        if not isinstance(op, Input):
            return self.g.add(op, *operands)
        subscript = ", ".join(f"{start}:{end}" for start, end in box)
        part = self.g.add(replace(op, name=f"{op.name}[{subscript}]"))
        self.weight_parts[part] = (op.name, box)
        return part


def _view_of_part(view: ViewOp, operand: Node, box: Box) -> tuple[ViewOp, Box]:
    """Find the box of its operand that the part `box` of a view reads. Returns the view of that box too."""
    part = view_of_box(view, box)
    index = part.index
    spans = []
    for position, extent in zip(index, operand.shape, strict=True):
        low, high = interval(position)
        spans.append((int(max(low, 0)), int(min(high + 1, typical(extent)))))
    local = tuple(position - start for position, (start, _) in zip(index, spans, strict=True))
    return ViewOp(local, part.shape), tuple(spans)


def _pieces_within(concatenation: Node, axis: int, box: Box) -> Iterator[tuple[Node, Box]]:
    """Yield each operand of a concatenation that the part `box` reaches, with the box of it that is reached."""
    start, end = box[axis]
    for piece in concatenation.inputs:
        extent = typical(piece.shape[axis])
        span = (max(start, 0), min(end, extent))
        if span[0] < span[1]:
            yield piece, (*box[:axis], span, *box[axis + 1 :])
        start -= extent
        end -= extent
