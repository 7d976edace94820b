"""The microkernels of channels-first convolution, which read the staged input that `planar_convolution.py` lays out.

Both take a table `offsets` of `k` pairs: where a tap is in the staged input, and where its weight is in a filter.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.microkernels import one_register_vectors, zeroed_accumulators
from tensorglass.ir.types import DType


@dataclass(frozen=True)
class PlanarMicrokernel(Helper):
    """The microkernel `c[r, i] = sum(filters[r][v] * x[u + i] for u, v in offsets)`, for each of a tile's rows `r`.

    Its arguments are `(x, filters, offsets, k, count, c, c_stride)`. `filters` is a table of addresses. It computes
    whole tiles until they cover `count` values of `i`.
    """

    tile: Tile
    dtype: DType

    @property
    def symbol(self) -> str:
        return f"tile_{self.tile.rows}x{self.tile.width}_planar_{self.dtype}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b, one_register_vectors(b, self.dtype):
            x, filter_table, offsets, k, count, c, c_stride = b.parameters
            filters = [b.pointer(b.pointer(filter_table)[r], self.dtype) for r in range(self.tile.rows)]
            with b.loop(count, step=self.tile.width) as start:
                accumulators = zeroed_accumulators(b, self.tile, self.dtype)
                with b.loop(k) as t:
                    pixels = b.pointer(x, self.dtype) + start + b.pointer(offsets)[2 * t]
                    tap = b.pointer(offsets)[2 * t + 1]
                    for r, v, weight, vector in self._operands(b, [row + tap for row in filters], pixels):
                        accumulators[r][v].value = b.fma(vector, weight, accumulators[r][v].value)
                for r, row in enumerate(accumulators):
                    for v, accumulator in enumerate(row):
                        b.pointer(c, self.dtype).store(r * c_stride + start + v * b.lanes, accumulator.value)

    def _operands(self, b: Builder, weights: list[Pointer], pixels: Pointer) -> Iterator[tuple[int, int, Value, Value]]:
        """Yield each accumulator's row, vector and two factors. Only the shorter side stays in registers."""
        if self.tile.rows <= self.tile.vectors:
            held = [b.broadcast(weight[0]) for weight in weights]
            for v in range(self.tile.vectors):
                vector = pixels.load(v * b.lanes)
                yield from ((r, v, weight, vector) for r, weight in enumerate(held))
                b.compiler_barrier()  # Loading later operands early would spill the accumulators.
        else:
            held = [pixels.load(v * b.lanes) for v in range(self.tile.vectors)]
            for r in range(self.tile.rows):
                weight = b.broadcast(weights[r][0])
                yield from ((r, v, weight, vector) for v, vector in enumerate(held))
                b.compiler_barrier()


@dataclass(frozen=True)
class StripMicrokernel(Helper):
    """The microkernel for a single filter, whose tile is one vector of each of `rows` rows of the output.

    With no other filter to share a load with, it shares it among the `taps` rows whose windows hold it. `offsets` lists
    only the top tap of each such column of the filter, and the weights of the others follow `w_stride` apart.

    Its arguments are `(x, x_stride, filter, w_stride, offsets, k, height, width, c, c_stride)`. It computes whole tiles
    until they cover `height` by `width` pixels.
    """

    rows: int
    taps: int
    dtype: DType

    @property
    def symbol(self) -> str:
        return f"tile_{self.rows}_strip{self.taps}_{self.dtype}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 10) as b, one_register_vectors(b, self.dtype):
            x, x_stride, filter_address, w_stride, offsets, k, height, width, c, c_stride = b.parameters
            with b.loop(height, step=self.rows) as top, b.loop(width, step=b.lanes) as left:
                accumulators = [b.variable(b.constant(0, self.dtype, b.lanes)) for _ in range(self.rows)]
                with b.loop(k) as t:
                    pixels = b.pointer(x, self.dtype) + (top * x_stride + left) + b.pointer(offsets)[2 * t]
                    column = b.pointer(filter_address, self.dtype) + b.pointer(offsets)[2 * t + 1]
                    weights = [b.broadcast(column[tap * w_stride]) for tap in range(self.taps)]
                    for input_row in range(self.rows + self.taps - 1):
                        vector = pixels.load(0)
                        pixels += x_stride
                        for row, accumulator in enumerate(accumulators):
                            if 0 <= input_row - row < self.taps:
                                accumulator.value = b.fma(vector, weights[input_row - row], accumulator.value)
                        b.compiler_barrier()  # Loading later rows early would spill the accumulators.
                for row, accumulator in enumerate(accumulators):
                    b.pointer(c, self.dtype).store((top + row) * c_stride + left, accumulator.value)
