"""Packs the weights that a model has quantized in blocks, with their own scales and zero points, for the CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.encodings import encoding_of, stored_parts, varying_axes
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import compose, identity
from tensorglass.ir.operators import Full, Iota, MatMul
from tensorglass.ir.quantization import BYTES, PackedBlockMatMul, Unpack
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.panels import in_panels, packed_locations
from tensorglass.passes.precision import INT16_MAX, quantize
from tensorglass.passes.projections import has_constant_weight

# The lengths of block that the kernel takes. In a longer one, products of 16 bits by 8 might overflow their int32 sum.
BLOCKS = (256, 128, 64, 32, 16)


@dataclass(frozen=True)
class _BlockWeight:
    """A `[K, N]` weight as the operator that multiplies by it, and its bytes, scales and any zero points by row."""

    op: PackedBlockMatMul
    matrices: tuple[Node, ...]


def pack_block_weights(graph: Graph, panel_width: Callable[[int], int]) -> Graph:
    """Replace each linear layer whose weight is block-quantized with a `PackedBlockMatMul`.

    Its activations are quantized to 16 bits, with a scale for each row.
    """
    constants = constant_nodes(graph)
    locations: dict[str, Alias] = {}
    activations: dict[Node, tuple[Node, Node]] = {}
    packed: dict[Alias, list[Node]] = {}

    def pack(g: GraphBuilder, matrix: Node) -> Node:
        grouped = g.reshape(matrix, (1, *matrix.shape))
        panels = in_panels(g, grouped, panel_width(typical(matrix.shape[1])), 1)
        locations.update(packed_locations(grouped, panels))
        return panels

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node.op != MatMul() or not has_constant_weight(node, constants):
            return None
        a, w, *bias = inputs
        weight = _block_weight(g, w)
        if weight is None:
            return None
        if Alias.of(w) not in packed:
            packed[Alias.of(w)] = [pack(g, matrix) for matrix in weight.matrices]
        if a not in activations:
            integers, scale = quantize(g, a, range(a.rank - 1, a.rank), DType.I16, INT16_MAX)
            activations[a] = integers, scale
        integers, scale = activations[a]
        result = g.apply(pw.MULTIPLY, g.add(weight.op, integers, *packed[Alias.of(w)]), scale)
        return g.apply(pw.ADD, result, *bias) if bias else result

    result = rewrite(graph, rule)
    return replace(result, weights=result.weights | locations)


def _block_weight(g: GraphBuilder, w: Node) -> _BlockWeight | None:
    """Take `w` apart, if it is decoded from integers that have a scale for each block of K or are under 8 bits."""
    encoding = encoding_of(w)
    if encoding is None or encoding.dtype not in BYTES:
        return None
    values, scale, zero = stored_parts(g, w)
    bits, stored = _stored_bytes(g, values)
    if stored is None or (bits == 8 and 0 not in encoding.axes):
        return None
    if _is_widened(scale):
        (scale,) = stored_parts(g, scale)
    for block in BLOCKS:
        scales = _first_of_each(g, scale, block)
        zeros = _first_of_each(g, zero, block)
        if scales and zeros:
            op = PackedBlockMatMul(typical(w.shape[1]), bits=bits, signed=values.dtype.is_signed, block=block, zero=0)
            if isinstance(zeros.op, Full):
                return _BlockWeight(replace(op, zero=int(zeros.op.value)), (stored, scales))
            return _BlockWeight(op, (stored, scales, zeros))
    return None


def _is_widened(x: Node) -> bool:
    encoding = encoding_of(x)
    return encoding is not None and encoding.dtype.is_half


def _stored_bytes(g: GraphBuilder, values: Node) -> tuple[int, Node | None]:
    """Give the bits in each of `values[K, N]` and the bytes that hold them, or None unless their fields run along K."""
    op = values.base.op
    if not isinstance(op, Unpack):
        return 8, values
    per_byte = 8 // op.bits
    holders, fields = values.base.inputs
    view = Alias.of(values).view
    k, _ = identity(values.shape)
    if not isinstance(fields.op, Iota) or compose((fields.op.value,), fields.shape, view.index) != (k % per_byte,):
        return op.bits, None
    return op.bits, _first_of_each(g, g.add(view, holders), per_byte)


def _first_of_each(g: GraphBuilder, x: Node, block: int) -> Node | None:
    """Take one row from each `block` rows of the matrix `x`, or return None unless those are views of one row."""
    k, columns = x.shape
    if k % block != 0:
        return None
    by_block = g.reshape(x, (k // block, block, columns))
    return None if 1 in varying_axes(by_block) else g.slice(x, 0, 0, k // block, block)
