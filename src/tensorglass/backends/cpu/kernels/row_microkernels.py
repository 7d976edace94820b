"""The two microkernels of a fused depthwise convolution, each of which computes a row of pixels for one panel.

Both apply their post-ops to the accumulators while those are in registers. A model's layers mostly have the same
post-ops, and so still share these helpers.
"""

import functools
import hashlib
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, Value
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.depthwise import RowWindows
from tensorglass.backends.cpu.kernels.microkernels import (
    UNROLL,
    Accumulators,
    prefetch_and_advance,
    zeroed_accumulators,
)
from tensorglass.backends.cpu.kernels.pointwise import UncheckedMath
from tensorglass.ir.fused_depthwise import PostOps
from tensorglass.ir.operators import Full
from tensorglass.ir.types import DType
from tensorglass.program.encoding import encode

F32 = DType.F32
# Costlier post-ops need the registers that the matmul's accumulators fill, so they run in a loop of their own.
MAX_UNROLLED_COST = 8
# The cache lines of later weights that are prefetched for each `UNROLL` steps of K. That covers a panel in six tiles.
PREFETCHES = 2


@dataclass(frozen=True)
class MatMulRow(Helper):
    """Multiplies a row of pixels by one panel of weights, into the dense `out[pixel, tile.width]`.

    Its arguments are `(x, x_stride, offsets, k, pixels, panel, parameters, out, prefetch_address, prefetch_stride)`.
    Element `n` of a pixel is `offsets[n]` from its start. `parameters` is `[parameter, tile.width]`. The last pixel
    repeats to the end of its tile. It returns the address at which its prefetching stopped.
    """

    tile: Tile
    post_ops: PostOps

    @property
    def symbol(self) -> str:
        return f"tile_{self.tile.rows}x{self.tile.width}_row_{_digest(self.post_ops)}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 10) as b:
            self._emit(b)

    def _emit(self, b: Builder) -> None:
        x, x_stride, offsets, k, pixels, panel, parameters, out, prefetch_start, prefetch_stride = b.parameters
        width = self.tile.width
        is_unrolled = self.post_ops.cost <= MAX_UNROLLED_COST
        prefetch_address = b.variable(prefetch_start)

        def step(accumulators: Accumulators, rows: list[Pointer], n: Value) -> None:
            weights = [b.pointer(panel, F32).load(n * width + at) for at in range(0, width, b.lanes)]
            offset = b.pointer(offsets)[n]
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                element = b.broadcast(row[offset])
                for accumulator, weight in zip(row_accumulators, weights, strict=True):
                    accumulator.value = b.fma(element, weight, accumulator.value)
            b.compiler_barrier()  # Loading the next step's operands early would spill the accumulators.

        with b.loop(pixels, step=self.tile.rows) as first:
            rows = _tile_pointers(b, x, x_stride, first, self.tile.rows, pixels)
            results = b.pointer(out, F32) + first * width
            accumulators = zeroed_accumulators(b, self.tile)
            with b.loop(k & -UNROLL, step=UNROLL) as n:
                for u in range(UNROLL):
                    step(accumulators, rows, n + u)
                    if u < PREFETCHES:
                        prefetch_and_advance(b, prefetch_address, prefetch_stride)
            with b.loop(k, start=k & -UNROLL) as n:
                step(accumulators, rows, n)
            for vector in range(self.tile.vectors):
                values = [row[vector].value for row in accumulators]
                if is_unrolled:
                    values = _apply(b, self.post_ops, values, b.pointer(parameters, F32) + vector * b.lanes, width)
                for r, value in enumerate(values):
                    results.store(r * width + vector * b.lanes, value)

        if not is_unrolled:
            with b.loop(pixels) as pixel:
                for at in range(0, width, b.lanes):
                    place = b.pointer(out, F32) + (pixel * width + at)
                    (value,) = _apply(b, self.post_ops, [place.load(0)], b.pointer(parameters, F32) + at, width)
                    place.store(0, value)
        b.result = prefetch_address.value


@dataclass(frozen=True)
class DepthwiseRow(Helper):
    """Convolves dense and padded input rows `[pixel, width]` with one panel of filters, into a row of the output.

    Its arguments are `(table, filter_rows, pixels, channels, filters, parameters, out, out_stride)`. `table` has the
    address of the input under each row of the filter, which is read to the end of the last tile. `parameters` is
    `[parameter, width]`. If `masked`, the channels may not fill their last vector.
    """

    windows: RowWindows
    width: int
    masked: bool
    post_ops: PostOps

    @property
    def symbol(self) -> str:
        symbol = f"tile_{self.width}_depthwise_{self.windows}_row_{_digest(self.post_ops)}"
        return f"{symbol}_ragged" if self.masked else symbol

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 8) as b:
            self._emit(b)

    def _emit(self, b: Builder) -> None:
        table, filter_rows, pixels, channels, filters, parameters, out, out_stride = b.parameters
        windows = self.windows
        width = self.width
        with b.loop(pixels, step=windows.pixels) as first, b.loop(channels, step=b.lanes) as channel:
            results = _tile_pointers(b, out, out_stride, first, windows.pixels, pixels)
            accumulators = [b.variable(b.constant(0, F32, b.lanes)) for _ in results]
            with b.loop(filter_rows) as filter_row:
                row = b.pointer(b.pointer(table)[filter_row], F32) + (first * (windows.stride * width) + channel)
                taps = b.pointer(filters, F32) + (filter_row * (windows.taps * width) + channel)
                weights = [taps.load(tap * width) for tap in range(windows.taps)]
                windows.accumulate(b, accumulators, weights, (row.load(x * width) for x in windows.inputs()))
            values = [accumulator.value for accumulator in accumulators]
            values = _apply(b, self.post_ops, values, b.pointer(parameters, F32) + channel, width)
            mask = b.first_lanes(channels - channel) if self.masked else None
            # From the last to the first, so that the true last pixel overwrites those past the end of the row.
            for result, value in reversed(list(zip(results, values, strict=True))):
                result.store(channel, value, mask)
                result.prefetch(channel + pixels * out_stride)  # A panel's stores are too far apart to predict.


def _tile_pointers(b: Builder, row: Value, stride: Value, first: Value, count: int, pixels: Value) -> list[Pointer]:
    """Locate `count` pixels of the row at that address, from pixel `first` on. Past its `pixels`, the last repeats."""
    step = stride * F32.size
    last = row + (pixels - 1) * step
    addresses = [row + first * step]
    while len(addresses) < count:
        addresses.append(b.minimum(addresses[-1] + step, last))
    return [b.pointer(address, F32) for address in addresses]


def _apply(b: Builder, post_ops: PostOps, pixels: list[Value], parameters: Pointer, stride: int) -> list[Value]:
    """Emit `post_ops` for one vector of channels of some pixels. The vectors of `parameters` are `stride` apart."""
    loaded = [parameters.load(n * stride) for n in range(post_ops.parameters)]
    results = []
    for pixel in pixels:
        values = [pixel, *loaded]
        for step in post_ops.steps:
            if isinstance(step.op, Full):
                values.append(b.constant(step.op.value, F32, b.lanes))
            else:
                values.append(step.op.scalar(UncheckedMath(b), *(values[n] for n in step.operands)))
        results.append(values[-1] if post_ops.steps else pixel)
    return results


@functools.lru_cache(maxsize=64)
def _digest(post_ops: PostOps) -> str:
    return hashlib.sha256(encode(post_ops)).hexdigest()[:16]
