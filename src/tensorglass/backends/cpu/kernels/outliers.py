"""Makes `pmaddubsw` exact, by clipping the activations that could saturate it and multiplying their excess apart.

That instruction adds products in 16 bits, which can't overflow if the activations are small enough, and nearly all of a
real model's lie close to their zero point. So where they are large, they are clipped to the widest range that is safe
for the weights at hand, and those few *outliers* go in a list. Their excess is then multiplied in 32 bits.
"""

import functools
import operator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Mask, Module, Pointer, Value
from tensorglass.backends.cpu.builder.bytes import lowest_bit, mask_bits
from tensorglass.backends.cpu.builder.dots import multiply_byte_pairs, multiply_pairs, split_words
from tensorglass.backends.cpu.kernels.integer_microkernels import SIGN_BITS, STEP_WORDS, as_signed
from tensorglass.ir.types import DType

U8 = DType.U8
I16 = DType.I16
I32 = DType.I32
I64 = DType.I64
# An outlier is this many int32: its row, the offset of its word in a column of B, a word that is 1 in its own byte,
# and a word that has its excess in both halves.
OUTLIER_WORDS = 4
# An outlier costs as much as 16 other elements, and each multiplier takes about half as long again as the one before.
ELEMENTS_PER_OUTLIER = 32
# Activations that add up to no more than this can't overflow a 16-bit sum, whatever their weights.
SAFE_TOTAL = 255


def _load_words(source: Pointer, word: Value, mask: Mask, flips_sign: bool) -> Value:
    words = source.load(word, mask)
    return words ^ SIGN_BITS if flips_sign else words


@dataclass(frozen=True)
class CopyActivations(Helper):
    """Copies whole words of bytes. Its arguments are `(to, source, count)`, and `to` has room for whole vectors.

    It may change their signedness. If it `widens`, each word becomes two: its even bytes as int16, and its odd ones.
    """

    flips_sign: bool
    widens: bool

    @property
    def symbol(self) -> str:
        symbol = "widen_activations" if self.widens else "copy_activations"
        return f"{symbol}_flipped" if self.flips_sign else symbol

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 3) as b:
            to_address, source_address, count = b.parameters
            to = b.pointer(to_address, I32)
            for word, mask in b.vectors(count // 4):
                words = _load_words(b.pointer(source_address, I32), word, mask, self.flips_sign)
                if not self.widens:
                    to.store(word, words)
                    continue
                even, odd = ((words >> shift) & 0x00FF00FF for shift in (0, 8))
                for start in (0, b.lanes // 2):
                    interleaved = [start + lane + half for lane in range(b.lanes // 2) for half in (0, b.lanes)]
                    to.store(2 * (word + start), b.shuffle(even, odd, interleaved))


@dataclass(frozen=True)
class ClipActivations(Helper):
    """Copies dense rows of uint8 less `low`, clips to `span` what could overflow, and lists those outliers.

    Its arguments are `(to, source, count, k, low, span, outliers)`, where `k` is the length of a row, and `to` has
    room for whole vectors. It returns the number of outliers, or gives up with -1 if there are too many.
    If `is_summed`, a 16-bit sum runs over a step of K. If `flips_sign`, the source is int8, and counts from -128.
    """

    is_summed: bool
    flips_sign: bool

    @property
    def symbol(self) -> str:
        symbol = "clip_sums" if self.is_summed else "clip_pairs"
        return f"{symbol}_flipped" if self.flips_sign else symbol

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 7) as b:
            to_address, source_address, count, k, low, span, outliers_address = b.parameters
            vector_bytes = 4 * b.lanes
            lowest, ceiling = (b.value(b.convert(x, U8), U8, vector_bytes) for x in (low, span))
            found = b.variable(0)
            for word, mask in b.vectors(count // 4):
                words = _load_words(b.pointer(source_address, I32), word, mask, self.flips_sign)
                if mask is not None:
                    words = b.where(mask, words, split_words(b, lowest, I32))
                activations = split_words(b, words, U8)
                clipped = self._clipped(b, b.maximum(activations, lowest) - lowest, ceiling)
                b.pointer(to_address, I32).store(word, split_words(b, clipped, I32))

                pending = b.variable(mask_bits(b, ~b.equal(activations, clipped + lowest)))
                with b.when(~b.equal(pending.value, 0), likely=False), b.forever() as break_if:
                    position = word * 4 + lowest_bit(b, pending.value)
                    # Twice the allowed rate so far is unlikely to even out.
                    allowed = b.minimum(count // ELEMENTS_PER_OUTLIER, 2 * position // ELEMENTS_PER_OUTLIER + 16)
                    with b.when(found.value >= allowed, likely=False):
                        b.return_early(-1)
                    old, new = (b.convert(b.pointer(x, U8)[position], I64) for x in (source_address, to_address))
                    excess = (old ^ 0x80 if self.flips_sign else old) - low - new
                    _write_outlier(
                        b, b.pointer(outliers_address, I32) + found.value * OUTLIER_WORDS, position, k, excess
                    )
                    found.value += 1
                    pending.value &= pending.value - 1
                    break_if(b.equal(pending.value, 0))
            b.result = found.value

    def _clipped(self, b: Builder, activations: Value, ceiling: Value) -> Value:
        """Clip the bytes that share a 16-bit sum, wherever they add up to more than `SAFE_TOTAL`."""
        totals = multiply_byte_pairs(b, activations, b.constant(1, DType.I8, activations.lanes))
        distance = 2  # In halves of a word.
        while self.is_summed and distance < 2 * STEP_WORDS:
            totals += b.shuffle(totals, None, [lane ^ distance for lane in range(totals.lanes)])
            distance *= 2
        unlimited = split_words(b, b.where(totals > SAFE_TOTAL, b.constant(0, I16), -1), U8)
        return b.minimum(activations, ceiling | unlimited)


def _write_outlier(b: Builder, entry: Pointer, position: Value, k: Value, excess: Value) -> None:
    column = position % k
    fields = (position // k, column // 4, b.constant(1) << (column % 4 * 8), (excess & 0xFFFF) * 0x10001)
    for n, field in enumerate(fields):
        entry[n] = b.convert(field, I32)


@dataclass(frozen=True)
class AddOutliers(Helper):
    """Adds to C each outlier's excess times its row of B. Its arguments are `(outliers, count, b, c)`."""

    width: int
    b_type: DType
    c_stride: int

    @property
    def symbol(self) -> str:
        return f"outliers_{self.width}_of_{self.c_stride}_{self.b_type}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 4) as b:
            outliers_address, count, b_address, c_address = b.parameters
            with b.loop(count) as n:
                entry = b.pointer(outliers_address, I32) + n * OUTLIER_WORDS
                c = b.pointer(c_address, I32) + b.convert(entry[0], I64) * self.c_stride
                words = b.pointer(b_address, I32) + b.convert(entry[1], I64) * self.width
                selector = b.broadcast(entry[2])
                excess = b.broadcast(entry[3])
                for at in range(0, self.width, b.lanes):
                    weights = multiply_byte_pairs(b, selector, as_signed(words.load(at), self.b_type))
                    c.store(at, c.load(at) + multiply_pairs(b, weights, excess))


@dataclass(frozen=True)
class SumPanel(Helper):
    """Computes one panel's row of `PanelSums`. Its arguments are `(b, words, sums)`, where `words` is K / 4."""

    width: int
    b_type: DType

    @property
    def symbol(self) -> str:
        return f"sum_panel_{self.width}_{self.b_type}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 3) as b:
            b_address, words, sums_address = b.parameters
            sums = b.pointer(sums_address, I32)
            step_bound, pair_bound = (b.variable(b.constant(0, I32, b.lanes)) for _ in range(2))
            with b.loop(self.width, step=b.lanes) as column:
                total = b.variable(b.constant(0, I32, b.lanes))
                with b.loop(words, step=STEP_WORDS) as word:
                    step = b.pointer(b_address, I32) + (word * self.width + column)
                    vectors = [as_signed(step.load(n * self.width), self.b_type) for n in range(STEP_WORDS)]
                    for shifts in (24, 16), (8, 0):
                        pairs = [[(packed << shift) >> 24 for shift in shifts] for packed in vectors]
                        for pair in pairs:
                            pair_bound.value = b.maximum(pair_bound.value, _largest_sum(b, pair))
                        weights = [weight for pair in pairs for weight in pair]
                        step_bound.value = b.maximum(step_bound.value, _largest_sum(b, weights))
                        total.value += functools.reduce(operator.add, weights)
                sums.store(column, total.value)
            for n, bound in enumerate((step_bound, pair_bound)):
                sums[self.width + n] = b.reduce_lanes(bound.value, b.maximum)


def _largest_sum(b: Builder, weights: list[Value]) -> Value:
    """Compute the largest magnitude that a sum of some of `weights` has: that of the positive or the negative ones."""
    positive = functools.reduce(operator.add, (b.maximum(weight, 0) for weight in weights))
    return b.maximum(positive, positive - functools.reduce(operator.add, weights))
