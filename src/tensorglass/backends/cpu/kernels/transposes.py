"""Tiled transposes, for the loads of a loop kernel that are contiguous down its rows and not along its columns.

A task first transposes its tile of each such operand into scratch space, a square of registers at a time. Its loops
then read that as they would any contiguous operand, so the fused body needs no code of its own for this.
"""

from dataclasses import dataclass
from functools import partial

from tensorglass.backends.cpu.builder import Helper, Integer, Module, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.elements import VectorScope, VectorTermEmitter
from tensorglass.backends.cpu.kernels.frame import Positions
from tensorglass.ir.sizes import Size, ceil_divide, stride_along
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Load

# No ISA's square of registers is larger, so a tile that is padded to this is written without masks.
SQUARE = 16
_MOVED_AS = {1: DType.U8, 2: DType.I16, 4: DType.F32, 8: DType.F64}


@dataclass(frozen=True)
class TransposeTile(Helper):
    """`transpose(to, pitch, source, stride, rows, columns)`, for elements of `size` bytes.

    It sets `to[row * pitch + column] = source[column * stride + row]`, and may also write up to the next multiple of
    `SQUARE` rows and columns.
    """

    size: int

    @property
    def symbol(self) -> str:
        return f"transpose_{self.size}"

    def define(self, module: Module) -> None:
        dtype = _MOVED_AS[self.size]
        with module.function(self.symbol, 6) as b, b.vectors_of(b.lanes // max(self.size // 4, 1)):
            to_address, pitch, source_address, stride, rows, columns = b.parameters
            to = b.pointer(to_address, dtype)
            source = b.pointer(source_address, dtype)
            with b.loop(columns, step=b.lanes) as column:
                # Past the last column, that one is read again.
                lines = [source + b.minimum(column + n, columns - 1) * stride for n in range(b.lanes)]
                for row, mask in b.vectors(rows):
                    vectors = [line.load(row, mask) for line in lines]
                    if mask is None:
                        for line in lines:
                            line.prefetch(row + stride * SQUARE)
                    for n, vector in enumerate(b.transpose(vectors)):
                        to.store((row + n) * pitch + column, vector)


def stage_transposed_loads(
    terms: VectorTermEmitter,
    kernel: LoopKernel,
    corner: Positions,
    shape: tuple[Integer, Integer],
    largest: tuple[Size, Size],
) -> None:
    """Transpose a task's tile of each of the kernel's transposed loads, and make `terms` read those from there.

    Args:
        corner: The tile's first row and column.
        shape: How many rows and columns it has.
        largest: The most rows and columns that any task's tile has.
    """
    assert kernel.transposed is not None
    frame = terms.frame
    padded_rows, padded_columns = (ceil_divide(extent, SQUARE) * SQUARE for extent in largest)

    def read(tile: Pointer, pitch: Size, scope: VectorScope) -> Value:
        row = scope.positions[kernel.row] - corner[kernel.row]
        at = row * frame.size(pitch) - corner[kernel.column] + scope.positions[kernel.column]
        return tile.load(at, scope.mask) if scope.vector_axis == kernel.column else tile[at]

    for n in kernel.transposed.loads:
        load = terms.body[n]
        assert isinstance(load, Load)
        (offset,) = load.sizes
        stride = stride_along(offset, kernel.column)
        assert stride is not None
        # The further cache line keeps a square's rows out of each other's cache sets.
        pitch = padded_columns + CACHE_LINE // load.dtype.size
        tile = frame.book(f"tile{n}", padded_rows * pitch, load.dtype)
        source = frame.buffers[load.buffer] + frame.size(offset, corner)
        frame.b.call(TransposeTile(load.dtype.size), tile, frame.size(pitch), source, frame.size(stride), *shape)
        terms.staged[n] = partial(read, tile, pitch)
