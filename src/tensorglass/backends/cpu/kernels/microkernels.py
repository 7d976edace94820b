"""The microkernels that matmul, convolution, attention and recurrent layers share, and a transpose for packing.

The GEMM microkernel is BLIS's. It keeps a register tile of C in accumulators and, for each step of K, loads a row of a
packed panel of B, broadcasts one element of each row of A, and does a rank-1 update. Unlike in BLIS, A is not packed:
it is read through a table of row addresses, like XNNPACK's indirection buffer.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.dots import add_dot, load_words, pack_factor, pinned
from tensorglass.backends.cpu.isa import Isa, Tile
from tensorglass.ir.types import DType

F32 = DType.F32
# Steps of K in one iteration of the microkernel's loop. Four make the loop's overhead negligible beside the FMAs.
UNROLL = 4

# A register tile's accumulators, by row and then by vector.
Accumulators = list[list[StackSlot]]


def isa_for(isa: Isa, dtype: DType) -> Isa:
    """Describe `isa` as a microkernel with operands of `dtype` sees it: float64 has half as many lanes."""
    return replace(isa, lanes=isa.lanes // 2) if dtype is DType.F64 else isa


def one_register_vectors(b: Builder, dtype: DType) -> AbstractContextManager[None]:
    """Emit the `with` body with vectors that each fill one register with the accumulators for operands of `dtype`."""
    return b.vectors_of(isa_for(b.target.isa, dtype).lanes)


@dataclass(frozen=True)
class GemmMicrokernel(Helper):
    """The GEMM microkernel: `C[rows, width] = A[rows, K] @ B[K, width]`, or `+=`, with B and C dense.

    Its arguments are `(row_table, a_stride, b, k, c, accumulate, prefetch_address, prefetch_stride)`.

    `row_table` holds the address of each row of A, so the rows may lie anywhere. If `strided`, a row's elements are
    `a_stride` apart. A `known_step` is that stride as a constant, which the addressing modes absorb, and that saves a
    quarter of the instructions. Each iteration also prefetches `prefetches` cache lines that a later tile will need.

    If `windowed`, it sums over one row table for each tap of a convolution, while B runs on. It then takes three more
    arguments: the number of taps, the distance between their tables, and where in each row to start.

    `types` are those of A and B. Each step of K takes one 32-bit word of A, or one float64. C is float32, unless the
    operands are float64 or integers, for which it is float64 or int32.
    """

    tile: Tile
    strided: bool
    prefetches: int = 0
    windowed: bool = False
    types: tuple[DType, DType] = (F32, F32)
    known_step: int = 0

    @property
    def symbol(self) -> str:
        symbol = f"tile_{self.tile.rows}x{self.tile.width}"
        if self.strided:
            symbol += f"_strided{self.known_step or ''}"
        if self.windowed:
            symbol += "_windowed"
        if self.types != (F32, F32):
            symbol += "_{}_{}".format(*self.types)
        return f"{symbol}_prefetch{self.prefetches}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 11 if self.windowed else 8) as b, one_register_vectors(b, self.types[0]):
            self._emit(b)

    def _emit(self, b: Builder) -> None:
        """Emit the loops over the taps and over K, and then the update of C."""
        row_tables, a_stride, b_address, k, c_address, accumulate, prefetch_start, prefetch_stride = b.parameters[:8]
        window: Sequence[Integer] = b.parameters[8:] if self.windowed else (1, 0, 0)
        taps, table_stride, row_start = window
        a_type, b_type = self.types
        pack = pack_factor(a_type)
        word_type = DType.I32 if pack > 1 else a_type

        c = b.pointer(c_address, a_type.arithmetic if a_type.is_float else DType.I32)
        prefetch_address = b.variable(prefetch_start)
        accumulators = zeroed_accumulators(b, self.tile, c.dtype)
        steps = k // pack
        with b.loop(taps) as tap:
            a_rows = []
            for r in range(self.tile.rows):
                row = b.pointer(b.pointer(row_tables)[tap * table_stride + r], a_type) + row_start
                a_rows.append(b.pointer(row.address, word_type))
            panel = b.pointer(b_address, b_type) + tap * steps * (self.tile.width * pack)

            unrolled_steps = steps & -UNROLL
            with b.loop(unrolled_steps, step=UNROLL) as step:
                for u in range(UNROLL):
                    self._emit_step(b, accumulators, a_rows, a_stride, panel, step + u)
                    b.compiler_barrier()  # Loading the next step's operands early would spill the accumulators.
                    for _ in range(u, self.prefetches, UNROLL):
                        prefetch_and_advance(b, prefetch_address, prefetch_stride)
            with b.loop(steps, start=unrolled_steps) as step:
                self._emit_step(b, accumulators, a_rows, a_stride, panel, step)

        with b.when(accumulate > 0):
            for n, acc in enumerate(_row_major(accumulators)):
                acc.value += c.load(n * b.lanes)
        _store_tile(b, accumulators, c)

    def _emit_step(
        self, b: Builder, accumulators: Accumulators, a_rows: list[Pointer], a_stride: Value, panel: Pointer, k: Value
    ) -> None:
        """Emit the rank-1 update for step `k`: a row of B's panel times one broadcast word from each row of A."""
        a_type, b_type = self.types
        stride = self.known_step or a_stride
        b_vectors = [
            load_words(b, panel + (k * self.tile.width + column) * pack_factor(a_type), a_type)
            for column in range(0, self.tile.width, b.lanes)
        ]
        for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
            offset = k * stride if self.strided else k
            a_word = b.broadcast(a_row[offset])
            for acc, b_vector in zip(row_accumulators, b_vectors, strict=True):
                acc.value = add_dot(b, acc.value, a_word, b_vector, a_type)
                if b_type is DType.F16:  # LLVM would move the conversions ahead, and spill the accumulators.
                    acc.value = pinned(b, acc.value)


def zeroed_accumulators(b: Builder, tile: Tile, dtype: DType = F32) -> Accumulators:
    return [[b.variable(b.constant(0, dtype, b.lanes)) for _ in range(tile.vectors)] for _ in range(tile.rows)]


def _row_major(accumulators: Accumulators) -> list[StackSlot]:
    return [acc for row in accumulators for acc in row]


def _store_tile(b: Builder, accumulators: Accumulators, c: Pointer) -> None:
    for n, acc in enumerate(_row_major(accumulators)):
        c.store(n * b.lanes, acc.value)


def prefetch_and_advance(b: Builder, address: StackSlot, stride: Value) -> None:
    """Prefetch the cache line at `address`, and move `address` on by `stride` bytes."""
    b.pointer(address.value, DType.U8).prefetch()
    address.value += stride


def row_table(b: Builder, rows: int, first: Value, end: Integer, address_of: Callable[[Value], Pointer]) -> Pointer:
    """Build on the stack a microkernel's table of the addresses of `rows` rows of A, from row `first` on.

    From row `end` on, the last row's address repeats, so that a partial tile reads nothing out of bounds.
    """
    table = b.stack_array(DType.I64, rows)
    for r in range(rows):
        row = first if r == 0 else b.minimum(first + r, end - 1)
        table[r] = address_of(row).address
    return table


@dataclass(frozen=True)
class Transpose(Helper):
    """A helper that transposes a matrix of `dtype`, one square of registers at a time.

    Its arguments are `(to, to_stride, source, source_stride, rows, columns, width)`, and it sets
    `to[c, r] = source[r, c]` for r < `width`. Where `width` is more than `rows`, the source's last row repeats.
    """

    dtype: DType = F32

    @property
    def symbol(self) -> str:
        return "transpose" if self.dtype is F32 else f"transpose_{self.dtype}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b, one_register_vectors(b, self.dtype):
            to_address, to_stride, source_address, source_stride, rows, columns, width = b.parameters
            to = b.pointer(to_address, self.dtype)
            source = b.pointer(source_address, self.dtype)
            with b.loop(width, step=b.lanes) as r, b.loop(columns, step=b.lanes) as c:
                load_mask = b.first_lanes(columns - c)
                store_mask = b.first_lanes(width - r)
                square = []
                for n in range(b.lanes):
                    source_row = b.minimum(r + n, rows - 1)
                    square.append(source.load(source_row * source_stride + c, load_mask))
                transposed = b.transpose(square)
                # From the last to the first, so that the true last column overwrites those past the edge.
                for n in reversed(range(b.lanes)):
                    to_row = b.minimum(c + n, columns - 1)
                    to.store(to_row * to_stride + r, transposed[n], store_mask)
