"""The ways to take the integer dot products of a quantization block, one for each kind of CPU instruction.

A multiplier cuts a block into steps. In each step it unpacks one word of weights for each column, and multiplies that
by one word of each row's activations. All multipliers give the same integers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.builder.dots import (
    add_dot,
    add_pair_products,
    multiply_byte_pairs,
    multiply_pairs,
    pack_factor,
    pinned,
    split_words,
    unpack_field_pairs,
)
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.blocks import BLOCK
from tensorglass.ir.types import DType

I16 = DType.I16
I32 = DType.I32
# Multiplying a byte by this repeats it through a word.
EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class BlockMultiplier(ABC):
    """Multiplies weights of `bits` bits by activations of type `operand`. `name` goes into a microkernel's symbol."""

    name: ClassVar[str]
    operand: ClassVar[DType]
    bits: int

    @property
    def steps(self) -> int:
        return BLOCK // pack_factor(self.operand)

    @property
    def steps_per_word(self) -> int:
        """How many steps one word of packed weights serves."""
        return self.steps // self.bits

    @property
    def zero_point(self) -> int:
        """What `unpack` adds to each weight."""
        return 0

    @abstractmethod
    def element_order(self) -> list[int]:
        """List a block's elements in the order in which the steps unpack them."""

    @abstractmethod
    def unpack(self, b: Builder, words: Value, index: int) -> Value:
        """Unpack the weights of step `index`, among those that the packed `words` serve."""

    def start(self, b: Builder, starting_value: Value) -> Value:
        """Give the first value of an accumulator whose dot products are to be added to `starting_value`."""
        return starting_value

    @abstractmethod
    def add_products(self, b: Builder, accumulator: Value, activations: Value, weights: Value) -> Value:
        """Add one step's products to `accumulator`."""

    def finish(self, b: Builder, accumulator: Value, starting_value: Value) -> Value:
        """Turn an accumulator into the block's int32 dot products."""
        return accumulator


class Int16Multiplier(BlockMultiplier):
    """Multiplies pairs of int16, with `vpdpwssd` or `pmaddwd` on x86. Every CPU can do this."""

    name = "pairs"
    operand = I16

    def element_order(self) -> list[int]:
        return list(range(BLOCK))

    def unpack(self, b: Builder, words: Value, index: int) -> Value:
        return unpack_field_pairs(b, words, index, self.bits)

    def add_products(self, b: Builder, accumulator: Value, activations: Value, weights: Value) -> Value:
        return pinned(b, add_pair_products(b, accumulator, activations, weights))


class ByteMultiplier(BlockMultiplier):
    """The base of the multipliers that take four bytes in each step. It unpacks 4-bit weights as unsigned."""

    operand = DType.I8

    @property
    def zero_point(self) -> int:
        return 1 << (self.bits - 1)

    def element_order(self) -> list[int]:
        fields = 16 // self.bits  # In each half of a word.
        order = []
        for step in range(self.steps):
            word_row, index = divmod(step, self.steps_per_word)
            for byte in range(4):
                half, byte_in_half = divmod(byte, 2)
                field = byte_in_half * self.steps_per_word + index
                order.append(2 * (word_row * fields + field) + half)
        return order

    def unpack(self, b: Builder, words: Value, index: int) -> Value:
        field_mask = (1 << self.bits) - 1
        fields = (words >> (index * self.bits)) & (field_mask * EVERY_BYTE)
        return fields ^ (self.zero_point * EVERY_BYTE)  # Flipping the sign bit adds the zero point.


class VnniMultiplier(ByteMultiplier):
    """Multiplies with x86's `vpdpbusd`, in which the weights are the unsigned operand."""

    name = "vnni"

    def add_products(self, b: Builder, accumulator: Value, activations: Value, weights: Value) -> Value:
        return pinned(b, add_dot(b, accumulator, weights, activations, DType.U8))


class SdotMultiplier(ByteMultiplier):
    """Multiplies with Arm's `sdot`, whose operands are both signed. An unsigned 4-bit weight fits a signed byte."""

    name = "sdot"

    def add_products(self, b: Builder, accumulator: Value, activations: Value, weights: Value) -> Value:
        return pinned(b, add_dot(b, accumulator, activations, weights, DType.I8))


class BytePairMultiplier(ByteMultiplier):
    """Multiplies with x86's `pmaddubsw`, and accumulates a whole block in the int16 halves of a word.

    Each half sums 16 products, which come to at most 16 * 15 * 127 = 30,480.
    """

    name = "bytepairs"

    def start(self, b: Builder, starting_value: Value) -> Value:
        return b.constant(0, I32, b.lanes)

    def add_products(self, b: Builder, accumulator: Value, activations: Value, weights: Value) -> Value:
        halves = split_words(b, accumulator, I16) + multiply_byte_pairs(b, weights, activations)
        return pinned(b, split_words(b, halves, I32))

    def finish(self, b: Builder, accumulator: Value, starting_value: Value) -> Value:
        ones = b.constant(1, I16, 2 * b.lanes)
        return multiply_pairs(b, accumulator, ones) + starting_value


def multiplier_for(target: CpuTarget, operand: DType, bits: int) -> BlockMultiplier:
    """Choose the multiplier for activations of the type that `target.operand_type` gave."""
    if operand is I16:
        return Int16Multiplier(bits)
    assert bits == 4, "only 4-bit weights go with 8-bit activations"
    if target.dot == "vnni":
        return VnniMultiplier(bits)
    if target.dot == "dotprod":
        return SdotMultiplier(bits)
    return BytePairMultiplier(bits)
