"""Lowers ONNX Runtime's matmul and gather of block-quantized weights, as plain ones of a weight that is decoded.

Later passes find that encoding, so the decoded weight is never stored.
"""

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.operators.indexing import gather
from tensorglass.frontends.onnx.operators.matrices import matmul
from tensorglass.frontends.onnx.operators.quantization import dequantize
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.sub_byte import unpacked
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Iota
from tensorglass.ir.quantization import LookUp, Unpack
from tensorglass.ir.sizes import ceil_divide
from tensorglass.ir.types import DType

F32 = DType.F32
# What each 4-bit code of bitsandbytes stands for, by `quant_type`: its 4-bit floats, and its normal quantiles (NF4).
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODE_BOOKS = (
    (*_FP4_MAGNITUDES, *(-x for x in _FP4_MAGNITUDES)),
    (
        *(-1, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0),
        *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1),
    ),
)


def _middle(g: OnnxLowering, bits: int) -> Node:
    """Give the zero point of unsigned weights that come with none."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"there is no kernel for weights of {bits} bits")
    return g.full((), 1 << bits - 1, DType.U8)


@lowers("com.microsoft.MatMulNBits")
def block_matmul(
    g: OnnxLowering,
    a: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    block_of_row: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    """Multiply `a` by a `[K, N]` weight, each of whose columns is packed in blocks that have a scale and a zero point.

    `accuracy_level` only allows activations to be rounded more coarsely than ours are.
    """
    if weight_prepacked:
        raise Unsupported("its weight is packed for one of ONNX Runtime's own kernels")
    middle = _middle(g, bits)
    g.require_equal(a.shape[-1], K)
    blocks = ceil_divide(K, block_size)
    padded_k = blocks * block_size
    x = g.pad(g.cast(a, F32), -1, 0, padded_k - K)
    values = unpacked(g, g.reshape(packed, (N, padded_k * bits // 8)), 1, padded_k, bits)
    scales = g.reshape(g.cast(scales, F32), (N, blocks))
    if zeros and not zeros.dtype.is_float:
        zeros = unpacked(g, g.reshape(zeros, (N, zeros.type.count // N)), 1, blocks, bits)
    elif zeros:
        zeros = g.reshape(g.cast(zeros, F32), (N, blocks))

    if block_of_row:
        # The rows of a block are not adjacent, so each row is given a scale and a zero point of its own.
        index = g.pad(g.slice(block_of_row, 0, 0, K), 0, 0, padded_k - K)
        scales = gather(g, scales, index, axis=1)
        zeros = zeros and gather(g, zeros, index, axis=1)
        block_size = 1
    whole_zeros = zeros if zeros and zeros.dtype.is_integer else middle
    weight = dequantize(g, values, scales, whole_zeros, block_size=block_size)
    result = matmul(g, x, g.move_axis(weight, 0, 1))
    if zeros and zeros.dtype.is_float:
        # A fractional zero point moves all of a block's weights alike, which adds a multiple of its activations' sum.
        offsets = g.apply(pw.MULTIPLY, g.apply(pw.SUBTRACT, g.cast(middle, F32), zeros), scales)
        by_block = (*x.shape[:-1], offsets.shape[1])
        block_sums = g.reshape(g.reduce("sum", g.reshape(x, (*by_block, block_size)), [x.rank]), by_block)
        result = g.apply(pw.ADD, result, matmul(g, block_sums, g.move_axis(offsets, 0, 1)))
    return g.cast(g.apply(pw.ADD, result, g.cast(bias, F32)) if bias else result, a.dtype)


@lowers("com.microsoft.MatMulBnb4")
def code_book_matmul(
    g: OnnxLowering,
    a: Node,
    packed: Node,
    scales: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Node:
    """Multiply `a` by a weight of 4-bit codes, which is flat and has a scale for each block.

    No matmul kernel looks codes up, so each call first decodes the weight, as ONNX Runtime does.
    """
    row, column = identity((N, K))
    position = row * K + column

    def spread(x: Node, repeats: int) -> Node:
        return g.view(g.reshape(x, (x.type.count,)), (N, K), (position // repeats,))

    # The first code of a byte is its high half.
    codes = g.add(Unpack(4, signed=False), spread(packed, 2), g.add(Iota(1 - position % 2, (N, K))))
    numbers = g.add(LookUp(tuple(map(float, _CODE_BOOKS[quant_type]))), codes)
    weight = g.apply(pw.MULTIPLY, numbers, spread(g.cast(scales, F32), block_size))
    return g.cast(matmul(g, g.cast(a, F32), g.move_axis(weight, 0, 1) if transB else weight), a.dtype)


@lowers("com.microsoft.GatherBlockQuantized")
def block_gather(
    g: OnnxLowering,
    table: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """Gather from a table of 4-bit integers, or of bytes that pack `bits` bits each along the last axis."""
    if table.dtype is DType.U8:
        middle = _middle(g, bits)
        table = unpacked(g, table, -1, table.shape[-1] * 8 // bits, bits)
        zeros = unpacked(g, zeros, -1, scales.shape[-1], bits) if zeros else middle
    axis = axis_in(quantize_axis, table.rank)
    decoded = dequantize(g, table, g.cast(scales, F32), zeros, axis=axis, block_size=block_size)
    return g.cast(gather(g, decoded, indices, axis=gather_axis), scales.dtype)
