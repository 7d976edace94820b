"""Lowers NonMaxSuppression to a loop, each of whose iterations selects one box in every class of every image."""

import functools
import math

from tensorglass.frontends.onnx.lowering import OnnxLowering, lowers
from tensorglass.frontends.shared.compaction import compacted_positions, nonzero_coordinates, pick
from tensorglass.frontends.shared.control import BodyResults, build_loop
from tensorglass.frontends.shared.selection import take_along
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType

# For each of the two image axes, where each box starts and ends.
Edges = list[tuple[Node, Node]]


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
    images, _, total = scores.shape
    boxes = g.conform(boxes, (images, total, 4))
    if boxes.shape != (images, total, 4):
        raise ValueError(f"the boxes {boxes.type} don't go with the scores {scores.type}")
    if most is None or 0 in scores.shape:
        return g.full((0, 3), 0, DType.I64)
    # A box that is never selected leaves no row empty, whatever the data.
    boxes = g.pad(boxes, 1, 0, 1)
    scores = g.pad(scores, 2, 0, 1, math.nan)
    candidates, is_candidate = _candidates(g, scores, score_threshold)
    places = [g.positions(candidates.shape, 0), candidates]
    edges = [(pick(g, low, places), pick(g, high, places)) for low, high in _edges(g, boxes, center_point_box)]
    threshold = g.reshape(overlap_threshold, ()) if overlap_threshold else g.full((), 0, boxes.dtype)
    picks = _select(g, take_along(g, scores, 2, candidates), edges, is_candidate, threshold, g.reshape(most, ()))
    image, category, turn = nonzero_coordinates(g, g.apply(pw.GREATER_EQUAL, picks, 0))
    box = pick(g, candidates, [image, category, pick(g, picks, [image, category, turn])])
    return g.concat([g.reshape(column, (*column.shape, 1)) for column in (image, category, box)], 1)


def _candidates(g: OnnxLowering, scores: Node, threshold: Node | None) -> tuple[Node, Node]:
    """List each class's boxes that score above `threshold`, in padded rows. Also tells which are no padding."""
    if threshold is None:
        return g.positions(scores.shape, 2), g.apply(pw.EQUAL, scores, scores)
    passes = g.apply(pw.GREATER, scores, g.reshape(threshold, ()))
    counts = g.reduce("sum", g.cast(passes, DType.I64), [2])
    longest = g.read_size(g.reduce("max", counts, [0, 1]), bound=scores.shape[2])
    candidates = compacted_positions(g, passes, longest + 1)
    return candidates, g.apply(pw.LESS, g.positions(candidates.shape, 2), counts)


def _edges(g: OnnxLowering, boxes: Node, has_centres: int) -> Edges:
    """Find the edges of boxes that are given by two opposite corners, or by their centres and sizes."""
    shape = boxes.shape[:2]
    columns = [g.view(boxes, shape, (*identity(shape), n)) for n in range(4)]
    edges = []
    for first, second in (columns[0::2], columns[1::2]):
        if has_centres:
            half = g.apply(pw.DIVIDE, second, 2)
            edges.append((g.apply(pw.SUBTRACT, first, half), g.apply(pw.ADD, first, half)))
        else:
            edges.append((g.apply(pw.MINIMUM, first, second), g.apply(pw.MAXIMUM, first, second)))
    return edges


def _select(g: OnnxLowering, scores: Node, edges: Edges, is_candidate: Node, threshold: Node, most: Node) -> Node:
    """Run the greedy selection. Returns the candidate that each class picks at each turn, or -1 once it has none."""
    positions = g.positions(scores.shape, 2)

    def any_of(mask: Node) -> Node:
        return g.reshape(g.reduce("max", mask, [0, 1, 2]), ())

    def iterate(number: Size, carried: list[Node]) -> BodyResults:
        (is_left,) = carried
        best = g.reduce("max", g.apply(pw.Where(), is_left, scores, -math.inf), [2])
        is_best = g.apply(pw.AND, is_left, g.apply(pw.EQUAL, scores, best))
        none = g.scalar(scores.shape[2], DType.I64)
        first = g.reduce("min", g.apply(pw.Where(), is_best, positions, none), [2])
        has_pick = g.apply(pw.LESS, first, none)
        chosen = g.apply(pw.Where(), has_pick, first, 0)
        picked = [(take_along(g, low, 2, chosen), take_along(g, high, 2, chosen)) for low, high in edges]
        goes = g.apply(pw.OR, _overlaps(g, edges, picked, threshold), g.apply(pw.EQUAL, positions, chosen))
        is_left = g.apply(pw.AND, is_left, g.apply(pw.NOT, goes))
        goes_on = g.apply(pw.AND, any_of(is_left), g.apply(pw.LESS, g.scalar(number + 1, DType.I64), most))
        return BodyResults(goes_on, [is_left], [g.reshape(g.apply(pw.Where(), has_pick, first, -1), scores.shape[:2])])

    starts = g.apply(pw.AND, any_of(is_candidate), g.apply(pw.GREATER, most, 0))
    (picks,) = build_loop(g, iterate, [is_candidate], starts, scores.shape[2]).stacks
    return g.move_axis(picks, 0, 2)


def _overlaps(g: OnnxLowering, boxes: Edges, others: Edges, threshold: Node) -> Node:
    """Tell where the intersection over the union is above `threshold`. A box with no area overlaps nothing."""

    def area(edges: Edges) -> Node:
        sides = (g.apply(pw.MAXIMUM, g.apply(pw.SUBTRACT, high, low), 0) for low, high in edges)
        return functools.reduce(functools.partial(g.apply, pw.MULTIPLY), sides)

    pairs = zip(boxes, others, strict=True)
    shared = area([(g.apply(pw.MAXIMUM, a[0], b[0]), g.apply(pw.MINIMUM, a[1], b[1])) for a, b in pairs])
    union = g.apply(pw.SUBTRACT, g.apply(pw.ADD, area(boxes), area(others)), shared)
    return g.apply(pw.GREATER, g.apply(pw.DIVIDE, shared, union), threshold)
