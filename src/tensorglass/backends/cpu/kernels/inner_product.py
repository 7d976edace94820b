"""The arithmetic of Winograd's inner product, which matmuls and attention share. `ir/pairing.py` explains the method.

An operand is a block `[step, TILE]`, so that each vector holds one step of K and every sum stays within its lane.
"""

from collections.abc import Callable, Iterator

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, StackSlot, Value
from tensorglass.backends.cpu.builder.dots import pinned
from tensorglass.ir.pairing import PERIOD, TILE
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32
# An operand is scaled by at most this power of two, which loses no element above 2**-106.
MAX_SCALE_EXPONENT = 20
_FRACTION_BITS = 23
_EXPONENT_BIAS = 127

# Loads an element of the left operand, given its row and its step within the current period.
Elements = Callable[[int, int], Value]


def zeros(b: Builder, dtype: DType = F32) -> StackSlot:
    return b.variable(b.constant(0, dtype, b.lanes))


def add_half_period(b: Builder, accumulators: list[StackSlot], a: Elements, panel: Pointer, subtracts: bool) -> None:
    """Emit one pair and one plain step of the period at `panel`: two additions and two FMAs for each row."""
    steps = (2, 3, 5) if subtracts else (0, 1, 4)
    b0, b1, b2 = (panel.load(step * TILE) for step in steps)
    for row, acc in enumerate(accumulators):
        a0, a1, a2 = (a(row, step) for step in steps)
        # x86 can broadcast only the operand that is subtracted, so `a0 - b1` is negated within the FMA.
        left, right = (-(b1 - a0), b0 - a1) if subtracts else (b1 + a0, b0 + a1)
        acc.value = pinned(b, b.fma(left, right, b.fma(a2, b2, acc.value)))


def add_plain_step(b: Builder, accumulators: list[StackSlot], a: Elements, panel: Pointer) -> None:
    """Emit the step at `panel`, with one FMA for each row."""
    vector = panel.load(0)
    for row, acc in enumerate(accumulators):
        acc.value = b.fma(a(row, 0), vector, acc.value)


def elements_of(steps: Pointer) -> Elements:
    """Read the left operand from `steps`, which has a vector for each step and a lane for each row."""
    return lambda row, step: steps[step * TILE + row]


def each_period(b: Builder, steps: Integer) -> Iterator[tuple[Value, int]]:
    """Emit the caller's `for` body as a loop over whole periods and then over single steps. Yield start and length."""
    paired_steps = steps - steps % PERIOD
    with b.loop(paired_steps, step=PERIOD) as step:
        yield step, PERIOD
    with b.loop(steps, start=paired_steps) as step:
        yield step, 1


def add_correction(b: Builder, correction: StackSlot, vectors: list[Value]) -> None:
    """Add to `correction` the alternating products of the pairs among `vectors`, which are a period or a plain step.

    Summing each sign apart would be quicker, but those sums grow with the operand's mean, and so do their errors.
    """
    if len(vectors) == PERIOD:
        correction.value = b.fma(-vectors[2], vectors[3], b.fma(vectors[0], vectors[1], correction.value))


def sum_up(b: Builder, block: Pointer, steps: Integer, scales: Value | None = None) -> tuple[Value, Value]:
    """Compute each lane's sum of squares over a block, and its correction. Any `scales` first multiply the block."""
    squares = [zeros(b) for _ in range(PERIOD)]
    correction = zeros(b)
    for step, length in each_period(b, steps):
        period = block + step * TILE
        vectors = [period.load(n * TILE) for n in range(length)]
        if scales is not None:
            vectors = [x * scales for x in vectors]
            for n, x in enumerate(vectors):
                period.store(n * TILE, x)
        for total, x in zip(squares, vectors, strict=False):
            total.value = b.fma(x, x, total.value)
        add_correction(b, correction, vectors)
    return sum((total.value for total in squares[1:]), squares[0].value), correction.value


def scales_between(b: Builder, squares: Value, reference: Value) -> Value:
    """Compute the powers of two nearest to `sqrt(reference / squares)`, from the difference of their exponents."""
    difference = b.reinterpret(reference, I32) - (b.reinterpret(squares, I32) & 0x7FFFFFFF)
    exponents = (difference + (1 << _FRACTION_BITS)) >> (_FRACTION_BITS + 1)
    exponents = b.minimum(b.maximum(exponents, -MAX_SCALE_EXPONENT), MAX_SCALE_EXPONENT)
    return b.reinterpret((exponents + _EXPONENT_BIAS) << _FRACTION_BITS, F32)
