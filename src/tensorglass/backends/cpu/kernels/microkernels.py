"""The helpers that matmul, convolution and attention share: the register tiles, and a transpose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.dots import add_dot, load_words
from tensorglass.backends.cpu.isa import Tile
from tensorglass.ir.types import DType

F32 = DType.F32
# Steps along the depth in one turn of the loop. Four make its own counting negligible beside the multiplications.
UNROLL = 4


@dataclass(frozen=True)
class TileProduct(Helper):
    """`c[rows, width] = a[rows, depth] @ b[depth, width]`, or `+=`, with `b` and `c` dense.

    `a` is a list of row addresses, so its rows may lie anywhere, and `strided` lets its elements lie apart too.
    A `known_step` between them becomes part of the instructions, which saves a quarter of them.
    Each turn of the loop also asks the cache for `prefetches` lines that a later tile will need.

    If `windowed`, it sums over several such lists, one for each tap of a convolution, while `b` runs on. It then
    also takes how many lists there are, how far apart, and where in each row to start.

    `types` are those of `a` and `b`. Each step takes one word of `a`, and `c` is float32 or, for integers, int32.
    """

    tile: Tile
    strided: bool
    prefetches: int = 0
    windowed: bool = False
    types: tuple[DType, DType] = (F32, F32)
    known_step: int = 0

    @property
    def symbol(self) -> str:
        variant = (
            f"_strided{self.known_step or ''}" * self.strided
            + "_windowed" * self.windowed
            + "_{}_{}".format(*self.types) * (self.types != (F32, F32))
        )
        return f"tile_{self.tile.rows}x{self.tile.width}{variant}_prefetch{self.prefetches}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 11 if self.windowed else 8) as b:
            lists, a_step, b_address, depth, c_address, accumulate, ahead, ahead_step = b.parameters[:8]
            window: Sequence[Integer] = b.parameters[8:] or (1, 0, 0)
            taps, list_step, start = window
            (operand, stored), several = self.types, 4 // self.types[0].size
            tile, c, wanted = self.tile, b.pointer(c_address, F32 if operand.is_float else DType.I32), b.variable(ahead)
            sums, depth = _zeroed_sums(b, tile, c.dtype), depth // several
            with b.loop(taps) as tap:
                starts = (b.pointer(b.pointer(lists)[tap * list_step + r], operand) + start for r in range(tile.rows))
                rows = [b.pointer(row.address, DType.I32 if several > 1 else F32) for row in starts]
                panel = b.pointer(b_address, stored) + tap * depth * (tile.width * several)

                def step(k: Value) -> None:
                    right = [
                        load_words(b, panel + (k * tile.width + v * b.lanes) * several, operand)
                        for v in range(tile.vectors)
                    ]
                    for row, totals in zip(rows, sums, strict=True):
                        left = b.broadcast(row[k * (self.known_step or a_step) if self.strided else k])
                        for total, vector in zip(totals, right, strict=True):
                            total.value = add_dot(b, total.value, left, vector, operand)

                unrolled = depth & -UNROLL
                with b.loop(unrolled, step=UNROLL) as k:
                    for u in range(UNROLL):
                        step(k + u)
                        b.compiler_barrier()  # Loading the next step's operands early would spill the sums.
                        for _ in range(u, self.prefetches, UNROLL):
                            b.pointer(wanted.value, DType.U8).prefetch()
                            wanted.value += ahead_step
                with b.loop(depth, unrolled) as k:
                    step(k)

            flat = [total for totals in sums for total in totals]
            with b.when(accumulate > 0):
                for n, total in enumerate(flat):
                    total.value += c.load(n * b.lanes)
            for n, total in enumerate(flat):
                c.store(n * b.lanes, total.value)


@dataclass(frozen=True)
class DepthwiseTile(Helper):
    """`(lists, list_step, taps, start, columns, b, c)`: `c[r, n]` is the sum of `a[tap][r][start + n] * b[tap, n]`.

    The lists are as for `TileProduct`. If `ragged`, only `columns` of each row are read.
    """

    tile: Tile
    ragged: bool

    @property
    def symbol(self) -> str:
        return f"tile_{self.tile.rows}x{self.tile.width}_depthwise{'_ragged' * self.ragged}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            lists, list_step, taps, start, columns, b_address, c_address = b.parameters
            tile, panel, c = self.tile, b.pointer(b_address, F32), b.pointer(c_address, F32)
            masks = {at: b.first_lanes(columns - at) if self.ragged else None for at in range(0, tile.width, b.lanes)}
            sums = _zeroed_sums(b, tile)
            with b.loop(taps) as tap:
                right = [panel.load(tap * tile.width + at) for at in masks]
                for r, totals in enumerate(sums):
                    row = b.pointer(b.pointer(lists)[tap * list_step + r], F32) + start
                    for total, vector, (at, mask) in zip(totals, right, masks.items(), strict=True):
                        total.value = b.fma(row.load(at, mask), vector, total.value)
            for n, total in enumerate(total for totals in sums for total in totals):
                c.store(n * b.lanes, total.value)


def _zeroed_sums(b: Builder, tile: Tile, dtype: DType = F32) -> list[list[StackSlot]]:
    return [[b.variable(b.constant(0, dtype, b.lanes)) for _ in range(tile.vectors)] for _ in range(tile.rows)]


def row_addresses(b: Builder, rows: int, first: Value, end: Integer, address: Callable[[Value], Pointer]) -> Pointer:
    """List the rows from `first` on. Past `end` the last one repeats, so a ragged tile reads nothing new."""
    addresses = b.stack_array(DType.I64, rows)
    for r in range(rows):
        addresses[r] = address(b.minimum(first + r, end - 1) if r else first).address
    return addresses


@dataclass(frozen=True)
class Transpose(Helper):
    """`(to, to_stride, source, source_stride, rows, columns, width)`: `to[c, r] = source[r, c]` for r < `width`.

    Where `width` is more than `rows`, the last row repeats.
    """

    @property
    def symbol(self) -> str:
        return "transpose"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            to_address, to_stride, source_address, source_stride, rows, columns, width = b.parameters
            to, source = b.pointer(to_address, F32), b.pointer(source_address, F32)
            with b.loop(width, step=b.lanes) as r, b.loop(columns, step=b.lanes) as c:
                inside, wanted = b.first_lanes(columns - c), b.first_lanes(width - r)
                square = [source.load(b.minimum(r + n, rows - 1) * source_stride + c, inside) for n in range(b.lanes)]
                # From the last to the first, so that the true last column overwrites those past the edge.
                for n, vector in reversed(list(enumerate(b.transpose(square)))):
                    to.store(b.minimum(c + n, columns - 1) * to_stride + r, vector, wanted)
