"""The transforms and the matmuls of Winograd's F(4x4, 3x3) in integers.

Lavin and Gray's matrix G has fractions. Here its rows are scaled to small integers, and the output transform scales
them on to 24 times G, so that the result is 576 times the convolution. Transformed signed bytes fit in 16 bits: inputs
grow at most 100 times, and weights 49 times. The 32-bit sums may wrap around, and then still give the result's lowest
26 bits, since 576 is 64 times an odd number. That is all of it, for a sum over no more than `CHUNK` channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, Value
from tensorglass.backends.cpu.builder.dots import add_pair_products, split_words
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.integer_microkernels import as_signed, row_tiles, signed_halves, store_rows
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, prefetch_and_advance
from tensorglass.ir.types import DType

I8 = DType.I8
I16 = DType.I16
I32 = DType.I32
TAPS = 3
PATCH = 4
SIDE = PATCH + TAPS - 1
POINTS = SIDE * SIDE
# The sum of 9 * 128 products of signed bytes is under 2**25 in magnitude.
CHUNK = 128
_INVERSE_OF_NINE = pow(9, -1, 1 << 32)


def weight_stride(width: int) -> int:
    """Give the words between two points of transformed weights. A spare cache line spreads them over the cache."""
    return CHUNK // 2 * width + CACHE_LINE // I32.size


def _input_line(d: Sequence[Value]) -> list[Value]:
    """Multiply by the transpose of B."""
    even = d[4] - d[2] * 4
    odd = d[3] - d[1] * 4
    near = d[4] - d[2]
    far = d[3] - d[1]
    return [(d[0] - d[2]) * 4 + near, even + odd, even - odd, near + far * 2, near - far * 2, d[5] - d[3] - far * 4]


def _weight_line(g: Sequence[Value]) -> list[Value]:
    """Multiply by G, with its rows scaled by 4, -6, -6, 24, 24 and 1."""
    ends = g[0] + g[2]
    far_ends = g[0] + g[2] * 4
    return [g[0], ends + g[1], ends - g[1], far_ends + g[1] * 2, far_ends - g[1] * 2, g[2]]


def _output_line(m: Sequence[Value]) -> list[Value]:
    """Scale by 6, -4, -4, 1, 1 and 24, and multiply by the transpose of A."""
    near_sum = (m[1] + m[2]) * 4
    near_difference = (m[1] - m[2]) * 4
    far_sum = m[3] + m[4]
    far_difference = m[3] - m[4]
    return [
        m[0] * 6 - near_sum + far_sum,
        far_difference * 2 - near_difference,
        far_sum * 4 - near_sum,
        far_difference * 8 - near_difference + m[5] * 24,
    ]


def _transform(
    line: Callable[[Sequence[Value]], list[Value]],
    side: int,
    load: Callable[[int], Value],
    store: Callable[[int, Value], None],
) -> None:
    """Apply `line` along both axes of a square. `load` and `store` take an element's row-major number."""
    columns = [line([load(i * side + j) for i in range(side)]) for j in range(side)]
    for i, row in enumerate(zip(*columns, strict=True)):
        results = line(row)
        for j, result in enumerate(results):
            store(i * len(results) + j, result)


@dataclass(frozen=True)
class TransformInput(Helper):
    """Transforms one patch's input to int16. Its arguments are `(table, first_channel, channels, to, point_stride)`.

    `table` has the address of each of the 36 pixels. Unsigned bytes count from 128. The middle two of every four
    channels change places, to pair up as the even and the odd bytes of a word of weights do.
    """

    dtype: DType

    @property
    def symbol(self) -> str:
        return f"winograd_input_{self.dtype}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 5) as b, b.vectors_of(2 * b.lanes):
            table, first_channel, channels, to, point_stride = b.parameters
            order = [at + n for at in range(0, b.lanes, 4) for n in (0, 2, 1, 3)]
            with b.loop(channels, step=b.lanes) as channel:

                def load(point: int) -> Value:
                    stored = b.pointer(b.pointer(table)[point], I8).load(first_channel + channel)
                    return b.convert(b.shuffle(stored if self.dtype.is_signed else stored ^ 0x80, None, order), I16)

                _transform(_input_line, SIDE, load, _strided_store(b, b.pointer(to, I16) + channel, point_stride))


def _strided_store(b: Builder, start: Pointer, stride: Value) -> Callable[[int, Value], None]:
    return lambda point, value: start.store(stride * point, value)


@dataclass(frozen=True)
class TransformWeights(Helper):
    """Transforms `k` channels of a panel to pairs of int16. Its arguments are `(b, tap_stride, k, to)`.

    The result is `[point, k / 2, width]`, with its points `weight_stride` apart. Unsigned bytes count from 128.
    """

    width: int
    dtype: DType

    @property
    def symbol(self) -> str:
        return f"winograd_weights_{self.width}_{self.dtype}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 4) as b:
            b_address, tap_stride, k, to_address = b.parameters
            with b.loop(k // 4) as word, b.loop(self.width, step=b.lanes) as column:
                source = b.pointer(b_address, I32) + (word * self.width + column)
                to = b.pointer(to_address, I32) + (word * (2 * self.width) + column)
                for byte in range(2):
                    self._transform_pairs(b, source, tap_stride // 4, byte, to + byte * self.width)

    def _transform_pairs(self, b: Builder, source: Pointer, tap_stride: Value, byte: int, to: Pointer) -> None:
        def load(tap: int) -> Value:
            return signed_halves(b, as_signed(source.load(tap_stride * tap), self.dtype), byte)

        def store(point: int, value: Value) -> None:
            to.store(point * weight_stride(self.width), split_words(b, value, I32))

        _transform(_weight_line, TAPS, load, store)


@dataclass(frozen=True)
class MultiplyPoints(Helper):
    """Does the matmul of int16 at each point: `C[point, rows, width] = A[point, rows, k] @ B[point, k, width]`.

    Its arguments are `(a, a_point_stride, rows, k, b, c, c_point_stride, prefetch_address)`. While it
    runs it prefetches as many untransformed weights as B was made from.
    """

    tile: Tile
    row_stride: int  # Of A. As a constant it frees a register for each row.

    @property
    def symbol(self) -> str:
        return f"winograd_tile_{self.tile.rows}x{self.tile.width}_of_{self.row_stride}_int16"

    def define(self, module: Module) -> None:
        width = self.tile.width
        with module.function(self.symbol, 8) as b:
            a_address, a_stride, rows, k, b_address, c_address, c_stride, prefetch_start = b.parameters
            prefetch_address = b.variable(prefetch_start)
            step_bytes = TAPS * TAPS * 2 * UNROLL * width // POINTS
            prefetch_stride = b.constant(step_bytes) // b.maximum(rows // self.tile.rows, 1)
            offsets = range(0, width, b.lanes)
            with b.loop(POINTS) as point:
                a = b.pointer(a_address, I16) + point * a_stride
                weights = b.pointer(b_address, I32) + point * weight_stride(width)
                c = b.pointer(c_address, I32) + point * c_stride
                for row, height in row_tiles(b, rows, self.tile.rows):
                    first = b.pointer((a + row * self.row_stride).address, I32)
                    a_rows = [first + r * self.row_stride // 2 for r in range(height)]
                    accumulators = [[b.variable(b.constant(0, I32, b.lanes)) for _ in offsets] for _ in a_rows]
                    with b.loop(k // 2, step=UNROLL) as first_word:
                        starts = [a_row + first_word for a_row in a_rows]
                        panel = weights + first_word * width
                        for word in range(UNROLL):
                            vectors = [panel.load(word * width + at) for at in offsets]
                            for start, row_accumulators in zip(starts, accumulators, strict=True):
                                activations = b.broadcast(start[word])
                                for acc, vector in zip(row_accumulators, vectors, strict=True):
                                    acc.value = add_pair_products(b, acc.value, activations, vector)
                            b.compiler_barrier()  # Loading the next operands early would spill the accumulators.
                        prefetch_and_advance(b, prefetch_address, prefetch_stride)
                    store_rows(b, accumulators, c + row * width, width)


@dataclass(frozen=True)
class TransformOutput(Helper):
    """Transforms the products of patches that lie side by side into four lines of exact sums, `[pixel, width]` each.

    Its arguments are `(products, point_stride, chunks, patches, column_sums, zero, to, line_stride)`. The products
    are `[chunk, point, patch, width]`, and `zero` is the input's zero point as a signed byte.
    """

    width: int

    @property
    def symbol(self) -> str:
        return f"winograd_output_{self.width}_int32"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 8) as b:
            products, point_stride, chunks, patches, column_sums, zero, to_address, line_stride = b.parameters
            with b.loop(patches) as patch, b.loop(self.width, step=b.lanes) as column:
                to = b.pointer(to_address, I32) + (patch * (PATCH * self.width) + column)
                initial = b.pointer(column_sums, I32).load(column) * -b.convert(zero, I32)
                with b.loop(chunks) as chunk:
                    source = b.pointer(products, I32) + (chunk * POINTS * point_stride + patch * self.width + column)
                    is_first = b.equal(chunk, 0)

                    def store(pixel: int, scaled: Value) -> None:
                        at = line_stride * (pixel // PATCH) + pixel % PATCH * self.width
                        to.store(at, b.where(is_first, initial, to.load(at)) + (scaled * _INVERSE_OF_NINE >> 6))

                    _transform(_output_line, SIDE, lambda point: source.load(point_stride * point), store)
