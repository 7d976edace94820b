"""The graph pass that hands matmuls and convolutions to cuBLAS and cuDNN.

The frontend widens 16-bit floats to float32. Where it has, this pass goes back to the model's own type.
"""

from dataclasses import replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.library import LibraryConvolution, LibraryMatMul, NarrowAttention
from tensorglass.ir.operators import Attention, Concat, Full, MatMul, ViewOp
from tensorglass.ir.pointwise import MULTIPLY, Cast, Copy
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import Size, at_least, maximum
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes

# A matmul whose K is this small is bound by memory, so a Triton kernel that fuses the epilogue saves a whole pass.
MAX_FUSED_K = 64


def use_libraries(graph: Graph) -> Graph:
    """Replace matmuls and convolutions with library calls, and run those and attention in 16 bits if the model does.

    A float32 matmul with a small K stays a generated kernel. Nodes that depend only on weights are left alone,
    since the CPU computes them.
    """
    constants = constant_nodes(graph)
    users = graph.users()

    def is_scaled(node: Node) -> bool:
        """Tell whether the result is multiplied next, as by `addmm`'s alpha. Until then it may not fit 16 bits."""
        return any(is_scaled(user) if isinstance(user.op, ViewOp) else user.op == MULTIPLY for user in users[node])

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        """Build the replacement for `node`, or return None to keep it."""
        op = node.op
        if isinstance(op, Cast) and op.dtype.is_half and _original_types(inputs[0]) == {op.dtype}:
            return _before_widening(g, inputs[0], op.dtype)
        if node in constants or not isinstance(op, MatMul | Convolution | Attention | Recurrence):
            return None
        if isinstance(op, Recurrence):  # Its kernel reads packed weights, so they become a single panel.
            projected, weights, *others = inputs
            panel = g.add(Copy(), g.reshape(weights, (1, *weights.shape)))
            return g.add(op, projected, panel, *others)

        operands = inputs[:3]  # Attention's fourth input is its mask, which stays float32.
        original_types = set().union(*map(_original_types, operands))
        dtype = original_types.pop() if len(original_types) == 1 and not is_scaled(node) else node.dtype
        if dtype.is_half:
            operands = [_before_widening(g, x, dtype) for x in operands]
        if isinstance(op, Convolution):
            result = _library_convolution(g, op.windows, *operands)
        elif isinstance(op, MatMul) and (dtype is not DType.F32 or not at_least(MAX_FUSED_K, inputs[0].shape[-1])):
            result = g.add(LibraryMatMul(), *operands)
        elif isinstance(op, Attention) and dtype.is_half:
            result = g.add(NarrowAttention(op.scale, op.causal, op.undefined), *operands, *inputs[3:])
        else:
            return None
        return g.cast(result, node.dtype)

    return rewrite(graph, rule)


def _original_types(x: Node) -> set[DType]:
    """Find the types that the elements of `x` had before they were widened to float32. Zeros fit any, so add none."""
    if isinstance(x.op, ViewOp | Concat):
        return set().union(*map(_original_types, x.inputs))
    if isinstance(x.op, Full) and x.op.value == 0:
        return set()
    if isinstance(x.op, Cast) and x.inputs[0].dtype.is_half:
        return {x.inputs[0].dtype}
    return {x.dtype}


def _before_widening(g: GraphBuilder, x: Node, dtype: DType) -> Node:
    """Rebuild `x` in the 16-bit `dtype`, applying its views and concatenations to the values before the casts."""
    if isinstance(x.op, ViewOp | Concat):
        parts = [_before_widening(g, part, dtype) for part in x.inputs]
        return g.add(x.op, *parts)
    return g.cast(x, dtype) if isinstance(x.op, Full) else x.inputs[0]


def _library_convolution(g: GraphBuilder, windows: tuple[Window, ...], x: Node, weights: Node) -> Node:
    """Build a convolution in the form that cuDNN takes: symmetric padding, and filters as `[out, *taps, in]`."""
    symmetric_windows = []
    for axis, window in enumerate(windows, 1):
        if not _has_symmetric_padding(window, x.shape[axis]):
            x = _pad_explicitly(g, x, axis, window)
            window = replace(window, before=0)
        symmetric_windows.append(window)
    groups, *taps, in_channels, out_channels = weights.shape
    outputs_first = g.move_axis(weights, -1, 1)
    filters = g.add(Copy(), g.reshape(outputs_first, (groups * out_channels, *taps, in_channels)))
    return g.add(LibraryConvolution(tuple(symmetric_windows)), x, filters)


def _has_symmetric_padding(window: Window, extent: Size) -> bool:
    """Tell whether padding both ends of the axis by `window.before` gives the window's number of results."""
    padded = extent + 2 * window.before
    return at_least(window.before, 0) and (padded - window.span) // window.stride + 1 == window.count


def _pad_explicitly(g: GraphBuilder, x: Node, axis: int, window: Window) -> Node:
    """Pad or crop `x` along `axis` to exactly the positions that `window` reads."""
    before = maximum(window.before, 0)
    after = maximum(window.end - x.shape[axis], 0)
    padded = g.pad(x, axis, before, after)
    return g.slice(padded, axis, before - window.before, window.end + window.before)
