"""Passes that make convolutions simpler."""

from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Concat, Full, MatMul


def simplify_convolutions(graph: Graph) -> Graph:
    """Take explicit zero padding into the convolution, and turn one that has a single tap into a matmul."""

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, Convolution):
            return None
        x, slides = _without_padding(inputs[0], list(node.op.windows))
        w, spans = inputs[1], zip(slides, x.shape[1:], strict=False)
        if w.shape[0] != 1 or not all(slide.taps == 1 and slide.stays_within(extent) for slide, extent in spans):
            return g.add(replace(node.op, windows=tuple(slides)), x, w)
        for axis, slide in enumerate(slides, 1):
            x = g.slice(x, axis, -slide.before, slide.count, slide.stride)
        return g.add(MatMul(node.op.precision), x, g.reshape(w, w.shape[-2:]))

    return rewrite(graph, rule)


def _without_padding(x: Node, slides: list[Window]) -> tuple[Node, list[Window]]:
    while isinstance(x.op, Concat) and 0 < (axis := x.op.axis) <= len(slides):
        inner = [n for n, piece in enumerate(x.inputs) if not (isinstance(piece.op, Full) and piece.op.value == 0)]
        if len(inner) != 1:
            break
        zeros = sum(piece.shape[axis] for piece in x.inputs[: inner[0]])
        slides[axis - 1] = replace(slides[axis - 1], before=slides[axis - 1].before + zeros)
        x = x.inputs[inner[0]]
    return x, slides
