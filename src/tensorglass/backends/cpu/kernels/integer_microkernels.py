"""The microkernels that multiply 8-bit integers exactly.

With VNNI or Arm's `sdot`, one instruction adds four products to each int32 accumulator. Without, x86 has `pmaddubsw`,
which is as wide but adds in 16 bits, and so is given only activations that `outliers.py` has made safe. Any other ISA,
and a block with too many outliers, widens the operands to 16 bits.
"""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorglass.backends.cpu.builder import Builder, Helper, Mask, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.dots import (
    add_dot,
    add_pair_products,
    has_byte_pairs,
    multiply_byte_pairs,
    multiply_pairs,
    pinned,
    split_words,
)
from tensorglass.backends.cpu.isa import Isa, Tile
from tensorglass.backends.cpu.kernels.microkernels import Accumulators, prefetch_and_advance
from tensorglass.ir.quantization import K_STEP
from tensorglass.ir.types import DType

U8 = DType.U8
I8 = DType.I8
I16 = DType.I16
I32 = DType.I32
I64 = DType.I64
# Flipping the top bit of each byte turns uint8 into int8 that is 128 less, and back.
SIGN_BITS = 0x80808080
STEP_WORDS = K_STEP // 4
_HALVES = (0x0000FFFF, 0xFFFF0000)
# Cache lines that are prefetched in a step of K. With two, six tiles of rows, as of a 7 by 7 image, cover any panel.
PREFETCHES = 2

# The steps of K, each as its first word in a row of A and its part of B's panel.
Steps = Iterator[tuple[Value, Pointer]]


class Multiplier(enum.Enum):
    """The instruction that a microkernel multiplies with."""

    DOT = "dot"  # VNNI's `vpdpbusd`, or Arm's `sdot`.
    BYTE_SUMS = "summed"  # `pmaddubsw`, whose results are added in 16 bits over a step of K.
    BYTE_PAIRS = "paired"  # `pmaddubsw`, whose results are widened at once.
    HALF_PAIRS = "widened"  # `pmaddwd` or its like, on a word's even bytes and then on its odd ones.

    @property
    def activation_bytes(self) -> int:
        return 2 if self is Multiplier.HALF_PAIRS else 1


def multipliers_of(b: Builder) -> list[Multiplier]:
    """List the ISA's multipliers, the fastest first. The last takes any activations."""
    if b.target.operand_type("int8").size == 1:
        return [Multiplier.DOT]
    clipped = [Multiplier.BYTE_SUMS, Multiplier.BYTE_PAIRS] if has_byte_pairs(b) else []
    return [*clipped, Multiplier.HALF_PAIRS]


def activation_type(b: Builder) -> DType:
    """Give the type in which the microkernels take A. B is always signed."""
    return I8 if b.target.operand_type("int8") is I8 else U8


@dataclass(frozen=True)
class IntegerMicrokernel(Helper):
    """Multiplies a block of rows by one panel: `C[rows, width] = (A[rows, K] - zero) @ B[K, width]`.

    Its arguments are `(a, rows, k, b, column_sums, zero, c, prefetch_address)`, where `k` is a multiple of `K_STEP`.
    A and B are dense, and C's rows are `c_stride` apart. If `b_type` is unsigned, B counts from 128. While it runs it
    prefetches a panel from `prefetch_address`.
    """

    tile: Tile
    multiplier: Multiplier
    b_type: DType
    c_stride: int

    @property
    def symbol(self) -> str:
        return f"panel_{self.tile.rows}x{self.tile.width}_of_{self.c_stride}_{self.b_type}_{self.multiplier.value}"

    def define(self, module: Module) -> None:
        width = self.tile.width
        with module.function(self.symbol, 8) as b:
            a_address, rows, k, b_address, sums_address, zero, c_address, prefetch_start = b.parameters
            column_sums = b.pointer(sums_address, I32)
            initial = b.stack_array(I32, width)
            for at in range(0, width, b.lanes):
                initial.store(at, column_sums.load(at) * -b.convert(zero, I32))
            prefetch_address = b.variable(prefetch_start)
            prefetch_stride = b.constant(K_STEP * width // PREFETCHES) // b.maximum(rows // self.tile.rows, 1)

            def each_step() -> Iterator[tuple[Value, Pointer]]:
                """Emit the caller's `for` body for each step of K, and yield its first word and its part of B."""
                with b.loop(k // 4, step=STEP_WORDS) as word:
                    yield word, b.pointer(b_address, I32) + word * width
                    for _ in range(PREFETCHES):
                        prefetch_and_advance(b, prefetch_address, prefetch_stride)

            emit_tile = self._summed_tile if self.multiplier is Multiplier.BYTE_SUMS else self._register_tile
            row_bytes = k * self.multiplier.activation_bytes
            for row, height in row_tiles(b, rows, self.tile.rows):
                a_rows = [b.pointer(a_address + (row + r) * row_bytes, I32) for r in range(height)]
                emit_tile(b, a_rows, each_step(), initial, b.pointer(c_address, I32) + row * self.c_stride)

    def _register_tile(self, b: Builder, a_rows: list[Pointer], steps: Steps, initial: Pointer, c: Pointer) -> None:
        """Multiply a tile whose int32 accumulators stay in registers."""
        offsets = range(0, self.tile.width, b.lanes)
        accumulators = [[b.variable(initial.load(at)) for at in offsets] for _ in a_rows]
        for first_word, panel in steps:
            starts = [a_row + first_word * self.multiplier.activation_bytes for a_row in a_rows]
            for word in range(STEP_WORDS):
                if self.multiplier is not Multiplier.HALF_PAIRS:
                    self._add_dots(b, accumulators, starts, panel, word)
                else:
                    for byte in range(2):
                        self._add_half_pairs(b, accumulators, starts, panel, word, byte)
                b.compiler_barrier()  # Loading the next operands early would spill the accumulators.
        store_rows(b, accumulators, c, self.c_stride)

    def _summed_tile(self, b: Builder, a_rows: list[Pointer], steps: Steps, initial: Pointer, c: Pointer) -> None:
        """Multiply a tile with `pmaddubsw`. The registers hold one step's 16-bit sums, which are then added to C."""
        offsets = range(0, self.tile.width, b.lanes)
        for r, at in itertools.product(range(len(a_rows)), offsets):
            c.store(r * self.c_stride + at, initial.load(at))
        ones = b.constant(1, I16, 2 * b.lanes)
        for first_word, panel in steps:
            sums: dict[int, Value] = {}  # By offset in C.
            for word in range(STEP_WORDS):
                weights = self._weights(b, panel, word)
                for r, a_row in enumerate(a_rows):
                    activations = b.broadcast(a_row[first_word + word])
                    for at, vector in zip(offsets, weights, strict=True):
                        offset = r * self.c_stride + at
                        products = multiply_byte_pairs(b, activations, vector)
                        sums[offset] = pinned(b, sums[offset] + products if word else products)
                b.compiler_barrier()
            for offset, partial in sums.items():
                c.store(offset, c.load(offset) + multiply_pairs(b, partial, ones))
            b.compiler_barrier()

    def _weights(self, b: Builder, panel: Pointer, word: int) -> list[Value]:
        width = self.tile.width
        return [as_signed(panel.load(word * width + at), self.b_type) for at in range(0, width, b.lanes)]

    def _add_dots(
        self, b: Builder, accumulators: Accumulators, a_rows: list[Pointer], panel: Pointer, word: int
    ) -> None:
        weights = self._weights(b, panel, word)
        for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
            activations = b.broadcast(a_row[word])
            for acc, vector in zip(row_accumulators, weights, strict=True):
                if self.multiplier is Multiplier.DOT:
                    acc.value = add_dot(b, acc.value, activations, vector, activation_type(b))
                else:
                    pairs = multiply_byte_pairs(b, activations, vector)
                    acc.value = add_dot(b, acc.value, pairs, b.constant(1, I16, pairs.lanes), I16)

    def _add_half_pairs(
        self, b: Builder, accumulators: Accumulators, a_rows: list[Pointer], panel: Pointer, word: int, byte: int
    ) -> None:
        """Multiply the lower or the upper `byte` of each 16-bit half of a word."""
        weights = [signed_halves(b, x, byte) for x in self._weights(b, panel, word)]
        for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
            activations = b.broadcast(a_row[2 * word + byte])
            for acc, vector in zip(row_accumulators, weights, strict=True):
                acc.value = pinned(b, acc.value + multiply_pairs(b, activations, vector))
        b.compiler_barrier()


def tile_for(isa: Isa, panel_width: int, multiplier: Multiplier) -> Tile:
    """Choose an `IntegerMicrokernel`'s tile. Widening at once takes two rows' registers for partial products."""
    tile = isa.tile_of_width(panel_width)
    return replace(tile, rows=tile.rows - 2) if multiplier is Multiplier.BYTE_PAIRS else tile


def as_signed(words: Value, dtype: DType) -> Value:
    return words if dtype.is_signed else words ^ SIGN_BITS


def signed_halves(b: Builder, words: Value, byte: int) -> Value:
    """Widen to int16 the lower or the upper signed `byte` of each 16-bit half of a word."""
    return (split_words(b, words, I16) << (8 - 8 * byte)) >> 8


def row_tiles(b: Builder, rows: Value, max_height: int) -> Iterator[tuple[Value, int]]:
    """Emit the caller's `for` body for each tile of `rows` rows, and yield its first row and its height.

    A tile of one row has too few accumulators to hide their latency, so odd rows join half-height tiles if they can.
    """
    half = max_height // 2
    in_odd_tiles = rows % half * (half + 1)
    first_row = b.where(in_odd_tiles <= rows, in_odd_tiles, 0)
    with b.loop(first_row, step=half + 1) as row:
        yield row, half + 1
    for height in sorted({max_height, half, 1}, reverse=True):
        end_row = rows - (rows - first_row) % height
        with b.loop(end_row, first_row, height) as row:
            yield row, height
        first_row = end_row


def store_rows(b: Builder, accumulators: list[list[StackSlot]], c: Pointer, stride: int) -> None:
    for r, row_accumulators in enumerate(accumulators):
        for v, acc in enumerate(row_accumulators):
            c.store(r * stride + v * b.lanes, acc.value)


@dataclass(frozen=True)
class IntegerDepthwiseMicrokernel(Helper):
    """Sums `(A[r][tap][start + n] - zero) * (B[tap, n] - b_zero[n])` over the taps into `C[r, n]`, for one panel.

    Its arguments are `(table, rows, taps, start, columns, b, b_zero, zero, weights, c)`. `table` has the address of
    each row's taps, for `rows` rounded up to whole tiles, and `weights` is scratch space for a panel of int32.
    If `masked`, only `columns` elements of each row are read.

    The tile is two vectors wide, so a pixel is one register of int16. It is multiplied in pairs twice: by weights that
    are zero for the odd channels, and by weights that are zero for the even ones.
    """

    tile: Tile
    masked: bool
    types: tuple[DType, DType]

    @property
    def symbol(self) -> str:
        symbol = "tile_{}x{}_depthwise_{}_{}".format(self.tile.rows, self.tile.width, *self.types)
        return f"{symbol}_ragged" if self.masked else symbol

    def define(self, module: Module) -> None:
        tile = self.tile
        a_type, b_type = self.types
        with module.function(self.symbol, 10) as b:
            table, rows, taps, start, columns, b_address, b_zero, zero, weights_address, c_address = b.parameters
            weights = b.pointer(weights_address, I32)
            with b.vectors_of(tile.width):
                mask = b.first_lanes(columns) if self.masked else None

            def load_pairs(source: Pointer, mask: Mask = None) -> Value:
                with b.vectors_of(tile.width):
                    return b.convert(source.load(0, mask), I16)

            zeros = b.value(b.convert(zero, I16), I16, tile.width)
            initial = [b.variable(b.constant(0, I32, b.lanes)) for _ in _HALVES]
            with b.loop(taps) as tap:
                stored = load_pairs(b.pointer(b_address, b_type) + tap * tile.width)
                pairs = split_words(b, stored - load_pairs(b.pointer(b_zero, b_type)), I32)
                for n, (half, total) in enumerate(zip(_HALVES, initial, strict=True)):
                    total.value -= multiply_pairs(b, zeros, pairs & half)
                    weights.store(tap * tile.width + n * b.lanes, pairs & half)

            in_order = [lane + n * b.lanes for lane in range(b.lanes) for n in range(2)]
            with b.loop(rows, step=tile.rows) as row:
                accumulators = [[b.variable(total.value) for total in initial] for _ in range(tile.rows)]
                with b.loop(taps) as tap:
                    vectors = [weights.load(tap * tile.width + at) for at in (0, b.lanes)]
                    for r, row_accumulators in enumerate(accumulators):
                        address = (b.pointer(table) + (row + r) * taps)[tap]
                        pixel = load_pairs(b.pointer(address, a_type) + start, mask)
                        for acc, vector in zip(row_accumulators, vectors, strict=True):
                            acc.value = add_pair_products(b, acc.value, pixel, vector)
                c = b.pointer(c_address, I32) + row * tile.width
                for r, (even, odd) in enumerate(accumulators):
                    for at in 0, b.lanes:
                        c.store(r * tile.width + at, b.shuffle(even.value, odd.value, in_order[at : at + b.lanes]))
