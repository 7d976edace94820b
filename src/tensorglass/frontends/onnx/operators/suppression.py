"""Lowers NonMaxSuppression: a kernel selects each class's boxes, and those are compacted into one list."""

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.compaction import nonzero_coordinates, pick
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.suppression import Suppress
from tensorglass.ir.types import DType


@lowers("NonMaxSuppression")
def non_max_suppression(
    g: OnnxLowering,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap_threshold: Node | None = None,
    score_threshold: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    """Select up to `most` boxes in each class, the best first, and skip those that overlap a selected one too much.

    Each row of the result is an image, a class and a box.
    """
    images, classes, total = scores.shape
    boxes = g.conform(boxes, (images, total, 4))
    if boxes.shape != (images, total, 4):
        raise ValueError(f"the boxes {boxes.type} don't go with the scores {scores.type}")
    if most is None or 0 in scores.shape:
        return g.full((0, 3), 0, DType.I64)
    limits = [g.reshape(most, ()), g.reshape(overlap_threshold, ()) if overlap_threshold else g.full((), 0, DType.F32)]
    if score_threshold:
        limits.append(g.reshape(score_threshold, ()))
    rows = g.add(Suppress(), _edges(g, boxes, center_point_box), scores, *limits)
    counts = g.cast(g.slice(rows, 2, 0, 1), DType.I64)
    longest = g.read_size(g.reduce("max", counts, [0, 1]), bound=total)
    turns = g.positions((images, classes, longest), 2)
    image, category, turn = nonzero_coordinates(g, g.apply(pw.LESS, turns, counts))
    box = g.cast(pick(g, rows, [image, category, g.apply(pw.ADD, turn, 1)]), DType.I64)
    return g.concat([g.reshape(column, (*column.shape, 1)) for column in (image, category, box)], 1)


def _edges(g: OnnxLowering, boxes: Node, has_centres: int) -> Node:
    """Give the low and then the high edges of boxes that have two opposite corners, or a centre and a size."""
    first = g.slice(boxes, 2, 0, 2)
    second = g.slice(boxes, 2, 2, 2)
    if not has_centres:
        return g.concat([g.apply(pw.MINIMUM, first, second), g.apply(pw.MAXIMUM, first, second)], 2)
    half = g.apply(pw.DIVIDE, second, 2)
    return g.concat([g.apply(pw.SUBTRACT, first, half), g.apply(pw.ADD, first, half)], 2)
