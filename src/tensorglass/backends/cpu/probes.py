"""Microbenchmarks of peak arithmetic throughput and memory bandwidth, for the profiler's roofline."""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, StackSlot
from tensorglass.backends.cpu.builder.dots import add_dot
from tensorglass.ir.types import DType

F32 = DType.F32
# Enough independent accumulators to hide an FMA's latency on any core, and few enough for 16 registers.
ACCUMULATORS = 12
# Memory is read in this many streams at once, since one core's prefetcher can't fill the bus from a single one.
READ_STREAMS = 8
MULTIPLY = "probe_multiply"
READ = "probe_read"


@dataclass(frozen=True)
class Probes(Helper):
    """The two generated loops that the profiler times.

    `multiply(iterations)` does `ACCUMULATORS` vector dot products of type `operand` in each iteration.
    `read(address, floats, iterations)` sums an array of float32 in each iteration.
    """

    operand: DType

    @property
    def symbol(self) -> str:
        return f"{MULTIPLY}_{self.operand}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 1) as b:
            _emit_multiply(b, self.operand)
        with module.function(READ, 3) as b:
            _emit_read(b)


def _emit_multiply(b: Builder, operand: DType) -> None:
    (iterations,) = b.parameters
    small = b.broadcast(1 / b.convert(iterations, F32))
    weights = b.reinterpret(small, DType.I32)
    accumulator_type = F32 if operand.is_float else DType.I32
    accumulators = [b.variable(b.convert(small + n, accumulator_type)) for n in range(ACCUMULATORS)]
    with b.loop(iterations):
        for acc in accumulators:  # Each is a factor too, or LLVM would hoist the multiplication out of the loop.
            acc.value = add_dot(b, acc.value, b.reinterpret(acc.value, DType.I32), weights, operand)
    _return_sum(b, accumulators)


def _emit_read(b: Builder) -> None:
    address, floats, iterations = b.parameters
    memory = b.pointer(address, F32)
    accumulators = [b.variable(b.constant(0, F32, b.lanes)) for _ in range(READ_STREAMS)]
    with b.loop(iterations), b.loop(floats // READ_STREAMS, step=b.lanes) as at:
        for stream, acc in enumerate(accumulators):
            acc.value += memory.load(at + stream * (floats // READ_STREAMS))
    _return_sum(b, accumulators)


def _return_sum(b: Builder, accumulators: list[StackSlot]) -> None:
    """Make the sum of the accumulators the function's result, so that LLVM can't remove the loop as dead code."""
    total = accumulators[0].value
    for acc in accumulators[1:]:
        total += acc.value
    b.result = b.convert(b.reduce_lanes(total, lambda x, y: x + y), DType.I64)
