"""The microkernel for block-quantized weights, and the helper that unpacks such weights once for many rows.

Packed blocks have the layout of `ir/blocks.py`. An unpacked block is one row of `width` words for each of its
multiplier's steps, followed by `width` float32 scales.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, Value
from tensorglass.backends.cpu.builder.dots import load_words, pinned
from tensorglass.backends.cpu.isa import Tile
from tensorglass.backends.cpu.kernels.block_multipliers import BlockMultiplier
from tensorglass.backends.cpu.kernels.microkernels import Accumulators, prefetch_and_advance
from tensorglass.ir.blocks import activation_block_bytes, block_bytes
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32
# Steps in one iteration of the inner loop: a whole block of bytes, or half a block of int16.
UNROLLED_STEPS = 8


@dataclass(frozen=True)
class WeightBlocks:
    """Reads the blocks of a panel of `width` columns, packed or unpacked, as the operands that `multiplier` takes."""

    multiplier: BlockMultiplier
    width: int
    is_unpacked: bool = False

    @property
    def name(self) -> str:
        return f"int{self.multiplier.bits}_{self.multiplier.name}" + ("_unpacked" if self.is_unpacked else "")

    @property
    def block_bytes(self) -> int:
        if self.is_unpacked:
            return (self.multiplier.steps + 1) * self.width * I32.size
        return block_bytes(self.multiplier.bits, self.width)

    def block(self, b: Builder, panel_address: Value, number: Value) -> Pointer:
        return b.pointer(panel_address + number * self.block_bytes, I32)

    def weights(self, b: Builder, block: Pointer, first_step: Integer, step: int, column: int) -> Value:
        """Load a vector of the weights of step `first_step + step`. `first_step` is the first of a packed word."""
        if self.is_unpacked:
            return block.load((first_step + step) * self.width + column)
        steps_per_word = self.multiplier.steps_per_word
        word_row, index = divmod(step, steps_per_word)
        words = (block + first_step * (self.width // steps_per_word)).load(word_row * self.width + column)
        return self.multiplier.unpack(b, words, index)

    def scales(self, b: Builder, block: Pointer, column: int) -> Value:
        """Load a vector of a block's scales, as float32."""
        if self.is_unpacked:
            return b.reinterpret(block.load(self.multiplier.steps * self.width + column), F32)
        scales = b.pointer((block + self.multiplier.bits * self.width).address, DType.BF16)
        return b.reinterpret(load_words(b, scales + column, F32), F32)


@dataclass(frozen=True)
class UnpackBlocks(Helper):
    """A helper that unpacks consecutive blocks of weights. Its arguments are `(to, source, blocks)`."""

    multiplier: BlockMultiplier
    width: int

    @property
    def symbol(self) -> str:
        return f"unpack_{self.width}_{WeightBlocks(self.multiplier, self.width).name}"

    def define(self, module: Module) -> None:
        packed = WeightBlocks(self.multiplier, self.width)
        unpacked = WeightBlocks(self.multiplier, self.width, is_unpacked=True)
        steps = self.multiplier.steps
        with module.function(self.symbol, 3) as b:
            to_address, source_address, blocks = b.parameters
            with b.loop(blocks) as block:
                source = packed.block(b, source_address, block)
                to = unpacked.block(b, to_address, block)
                for column in range(0, self.width, b.lanes):
                    for step in range(steps):
                        to.store(step * self.width + column, packed.weights(b, source, 0, step, column))
                    to.store(steps * self.width + column, b.reinterpret(packed.scales(b, source, column), I32))


@dataclass(frozen=True)
class BlockQuantizedMicrokernel(Helper):
    """The GEMM microkernel for integer activations and block-quantized weights.

    Its arguments are `(row_table, b, blocks, c, accumulate, prefetch_address, prefetch_stride)`, as for
    `GemmMicrokernel` except that K is counted in quantization blocks. Each block's dot products are exact integers,
    which are then scaled and added to the float32 C. So an element of C gets the same operations in the same order,
    whatever the tile's height and however K is cut.
    """

    tile: Tile
    weights: WeightBlocks
    has_block_activations: bool
    prefetches: int

    @property
    def symbol(self) -> str:
        activations = "blocks" if self.has_block_activations else "rows"
        return f"tile_{self.tile.rows}x{self.tile.width}_{self.weights.name}_{activations}_prefetch{self.prefetches}"

    def define(self, module: Module) -> None:
        tile = self.tile
        with module.function(self.symbol, 7) as b:
            row_table, b_address, blocks, c_address, accumulate, prefetch_start, prefetch_stride = b.parameters
            prefetch_address = b.variable(prefetch_start)
            a_rows = [b.pointer(b.pointer(row_table)[r], I32) for r in range(tile.rows)]
            c = _FloatTile(b, b.pointer(c_address, F32), tile, accumulate)
            with b.loop(blocks) as block:
                a_blocks = [a_row + block * self._words_per_a_block for a_row in a_rows]
                b_block = self.weights.block(b, b_address, block)
                for _ in range(self.prefetches):
                    prefetch_and_advance(b, prefetch_address, prefetch_stride)
                accumulators = self._accumulate_block(b, a_blocks, b_block)
                for n, (dot, scale) in enumerate(self._dots_and_scales(b, accumulators, a_blocks, b_block)):
                    c.add_product(n, dot, scale)
            c.store()

    @property
    def _words_per_a_block(self) -> int:
        multiplier = self.weights.multiplier
        if self.has_block_activations:
            return activation_block_bytes(multiplier.operand) // I32.size
        return multiplier.steps

    def _starting_value(self, b: Builder, a_block: Pointer) -> Value:
        """Give what a row's dot products start from, which takes out the weights' zero point."""
        multiplier = self.weights.multiplier
        if multiplier.zero_point == 0:
            return b.constant(0, I32, b.lanes)
        return b.broadcast(a_block[multiplier.steps + 1])

    def _accumulate_block(self, b: Builder, a_blocks: list[Pointer], b_block: Pointer) -> Accumulators:
        """Add up the integer dot products of one quantization block."""
        tile = self.tile
        multiplier = self.weights.multiplier
        accumulators = []
        for a_block in a_blocks:
            start = multiplier.start(b, self._starting_value(b, a_block))
            accumulators.append([b.variable(start) for _ in range(tile.vectors)])
        # A single row of A has too little work in one iteration to hide the loop's overhead, so it is fully unrolled.
        unroll = multiplier.steps if tile.rows == 1 else UNROLLED_STEPS
        with b.loop(multiplier.steps, step=unroll) as first_step:
            for step in range(unroll):
                columns = range(0, tile.width, b.lanes)
                b_vectors = [self.weights.weights(b, b_block, first_step, step, column) for column in columns]
                for a_block, row_accumulators in zip(a_blocks, accumulators, strict=True):
                    a_word = b.broadcast(a_block[first_step + step])
                    for acc, b_vector in zip(row_accumulators, b_vectors, strict=True):
                        acc.value = multiplier.add_products(b, acc.value, a_word, b_vector)
                if tile.rows > 1:
                    b.compiler_barrier()  # Keeping the packed words for the next step would spill the accumulators.
        return accumulators

    def _dots_and_scales(
        self, b: Builder, accumulators: Accumulators, a_blocks: list[Pointer], b_block: Pointer
    ) -> Iterator[tuple[Value, Value]]:
        """Yield each vector of a block's dot products as floats, row by row, with the scales that dequantize it."""
        multiplier = self.weights.multiplier
        b_scales = [self.weights.scales(b, b_block, column) for column in range(0, self.tile.width, b.lanes)]
        for a_block, row_accumulators in zip(a_blocks, accumulators, strict=True):
            a_scale = b.broadcast(b.reinterpret(a_block[multiplier.steps], F32)) if self.has_block_activations else None
            starting_value = self._starting_value(b, a_block)
            for acc, b_scale in zip(row_accumulators, b_scales, strict=True):
                dot = b.convert(multiplier.finish(b, acc.value, starting_value), F32)
                yield dot, b_scale if a_scale is None else a_scale * b_scale


class _FloatTile:
    """A microkernel's tile of C. It is in registers if it fits beside the integer accumulators, and else in L1."""

    def __init__(self, b: Builder, memory: Pointer, tile: Tile, accumulate: Value) -> None:
        """Start from the values in `memory` if `accumulate` is positive, and otherwise from zero."""
        self.b = b
        self.memory = memory
        offsets = range(0, tile.rows * tile.width, b.lanes)
        with b.when(b.equal(accumulate, 0)):
            for at in offsets:
                memory.store(at, 0)
        fits = 2 * len(offsets) <= b.target.isa.accumulators
        self.registers = [b.variable(memory.load(at)) for at in offsets] if fits else []

    def add_product(self, n: int, x: Value, y: Value) -> None:
        """Add `x * y` to vector number `n`, in row-major order."""
        b = self.b
        if self.registers:
            self.registers[n].value = pinned(b, b.fma(x, y, self.registers[n].value))
        else:
            self.memory.store(n * b.lanes, b.fma(x, y, self.memory.load(n * b.lanes)))

    def store(self) -> None:
        for n, register in enumerate(self.registers):
            self.memory.store(n * self.b.lanes, register.value)
