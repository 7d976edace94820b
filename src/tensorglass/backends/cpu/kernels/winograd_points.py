"""The matmuls of a Winograd convolution that runs as one kernel, between operands that stay in scratch space."""

from collections.abc import Callable

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.epilogue import IndexRange
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.matmul import MicrokernelArguments
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, GemmMicrokernel
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import MatMulKernel

# A spare cache line keeps the points from falling into the same cache sets.
SPARE = CACHE_LINE // DType.F32.size


class PointMatMuls:
    """Multiplies a task's transformed patches by one panel of the transformed weights at a time, point by point.

    `inputs` is `[point, row, channel]` and `sums` is `[point, row, tile.width]`, where each row is a patch. A task has
    at most `max_rows`. Each further one of a filter's `chunks` reads the row that is `dilation` rows further on.
    """

    def __init__(
        self,
        frame: KernelFrame,
        kernel: MatMulKernel,
        tile: Tile,
        *,
        points: int,
        max_rows: int,
        chunks: int = 1,
        dilation: int = 1,
    ) -> None:
        self.frame = frame
        self.kernel = kernel
        self.tile = tile
        self.points = points
        self.max_rows = max_rows
        self.chunks = chunks
        self.dilation = dilation
        self.channels = typical(kernel.k.extent)
        self.halo = (chunks - 1) * dilation
        self.input_stride = (max_rows + self.halo) * self.channels + SPARE
        self.sum_stride = max_rows * tile.width + SPARE
        self.inputs = frame.book("points", points * self.input_stride)
        self.sums = frame.book("sums", points * self.sum_stride)
        # The address of each row's first point. Past the last row, that one's repeats.
        self._row_table = frame.book("addresses", max_rows + self.halo, DType.I64)

    def set_rows(self, row_count: Value) -> None:
        """Say how many rows the task has, apart from its halo."""
        b = self.frame.b
        with b.loop(self.max_rows + self.halo) as row:
            self._row_table[row] = self.input_row(b.minimum(row, row_count + (self.halo - 1))).address

    def input_row(self, row: Value) -> Pointer:
        return self.inputs + row * self.channels

    def sum_row(self, row: Value) -> Pointer:
        return self.sums + row * self.tile.width

    def multiply(self, row_count: Value, panel: Value, prefetch: Callable[[IndexRange, Value], None]) -> None:
        """Fill `sums` for one panel. `prefetch` is called with the rows and the point of each register tile."""
        frame = self.frame
        b = frame.b
        tile = self.tile
        k = self.chunks * self.channels
        block_bytes = k * tile.width * DType.F32.size
        row_tiles = (row_count + (tile.rows - 1)) // tile.rows
        # The weights are read front to back, so each row tile prefetches a slice of the next point's.
        bytes_per_iteration = UNROLL * tile.width * DType.F32.size
        prefetches = typical(ceil_divide(bytes_per_iteration, CACHE_LINE * (self.max_rows // tile.rows)))
        slice_bytes = b.value(block_bytes) // row_tiles
        prefetch_stride = slice_bytes // max(k // UNROLL * prefetches, 1)
        microkernel = GemmMicrokernel(tile, strided=False, prefetches=prefetches, windowed=True)
        with b.loop(self.points) as point, b.loop(row_tiles) as row_tile:
            weights = frame.at(self.kernel.b, {}) + (panel * self.points + point) * (k * tile.width)
            row = row_tile * tile.rows
            prefetch((row, b.minimum(row + tile.rows, row_count)), point)
            sums = self.sum_row(row) + point * self.sum_stride
            prefetch_address = weights.address + block_bytes + row_tile * slice_bytes
            arguments = MicrokernelArguments(sums, b.constant(0), prefetch_address, prefetch_stride)
            window = (self.chunks, self.dilation, point * self.input_stride)
            b.call(microkernel, self._row_table + row, 1, weights, self.channels, *arguments, *window)
