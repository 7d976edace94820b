"""Hands products to a GPU's libraries, in the model's own 16-bit type where the frontend widened it."""

from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.library import LibraryConvolution, LibraryMatMul, NarrowAttention
from tensorglass.ir.operators import Attention, Concat, Full, MatMul, ViewOp
from tensorglass.ir.pointwise import MULTIPLY, Cast, Copy
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import at_least, maximum
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes

# A sum this short is bound by memory, so a kernel of ours that also does the epilogue saves a whole pass.
MAX_FUSED_DEPTH = 64


def use_libraries(graph: Graph) -> Graph:
    """What depends on weights alone is left as it is, since the CPU computes it."""
    constants, users = constant_nodes(graph), graph.users()

    def is_scaled(node: Node) -> bool:
        """As by `addmm`'s alpha, before which it may not fit 16 bits."""
        return any(is_scaled(x) if isinstance(x.op, ViewOp) else x.op == MULTIPLY for x in users[node])

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        if isinstance(op, Cast) and op.dtype.is_half and _half_types(inputs[0]) == {op.dtype}:
            return _narrowed(g, inputs[0], op.dtype)
        if node in constants or not isinstance(op, MatMul | Convolution | Attention | Recurrence):
            return None
        if isinstance(op, Recurrence):
            return g.add(op, inputs[0], g.add(Copy(), g.reshape(inputs[1], (1, *inputs[1].shape))), *inputs[2:])
        kinds = set().union(*map(_half_types, inputs[:3]))
        dtype = kinds.pop() if len(kinds) == 1 and not is_scaled(node) else DType.F32
        operands = [_narrowed(g, x, dtype) if dtype.is_half else x for x in inputs[:3]]
        if isinstance(op, Convolution):
            result = _convolution(g, op.windows, *operands)
        elif isinstance(op, MatMul) and (dtype.is_half or not at_least(MAX_FUSED_DEPTH, inputs[0].shape[-1])):
            result = g.add(LibraryMatMul(), *operands)
        elif isinstance(op, Attention) and dtype.is_half:
            result = g.add(NarrowAttention(op.scale, op.causal, op.undefined), *operands, *inputs[3:])
        else:
            return None
        return g.cast(result, DType.F32)

    return rewrite(graph, rule)


def _half_types(x: Node) -> set[DType]:
    """The types that its elements had before they were widened. Zeros fit any."""
    if isinstance(x.op, ViewOp | Concat):
        return set().union(*map(_half_types, x.inputs))
    if isinstance(x.op, Full) and x.op.value == 0:
        return set()
    return {x.inputs[0].dtype if isinstance(x.op, Cast) and x.inputs[0].dtype.is_half else DType.F32}


def _narrowed(g: GraphBuilder, x: Node, dtype: DType) -> Node:
    if isinstance(x.op, ViewOp | Concat):
        return g.add(x.op, *(_narrowed(g, part, dtype) for part in x.inputs))
    return g.cast(x, dtype) if isinstance(x.op, Full) else x.inputs[0]


def _convolution(g: GraphBuilder, slides: tuple[Window, ...], x: Node, w: Node) -> Node:
    even = []
    for axis, slide in enumerate(slides, 1):
        span, extent = slide.dilation * (slide.taps - 1) + 1, x.shape[axis]
        if not at_least(slide.before, 0) or (extent + 2 * slide.before - span) // slide.stride + 1 != slide.count:
            before = maximum(slide.before, 0)
            padded = g.pad(x, axis, before, maximum(slide.end - extent, 0))
            x, slide = g.slice(padded, axis, before - slide.before, slide.end + slide.before), replace(slide, before=0)
        even.append(slide)
    groups, *taps, depth, columns = w.shape
    filters = g.add(Copy(), g.reshape(g.move_axis(w, -1, 1), (groups * columns, *taps, depth)))
    return g.add(LibraryConvolution(tuple(even)), x, filters)
