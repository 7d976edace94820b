"""Loops that find this machine's limits."""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, StackSlot
from tensorglass.backends.cpu.builder.dots import add_dot
from tensorglass.ir.types import DType

F32 = DType.F32
# Enough independent sums to hide an FMA's latency on any core, and few enough for 16 registers.
SUMS = 12
MULTIPLY, READ = "probe_multiply", "probe_read"


@dataclass(frozen=True)
class Probes(Helper):
    """`multiply(turns)` does `SUMS` dot products in each turn. `read(address, floats, turns)` adds memory up."""

    operand: DType

    @property
    def symbol(self) -> str:
        return f"{MULTIPLY}_{self.operand}"

    def define(self, module: Module) -> None:
        with module.function(self.symbol, 1) as b:
            (turns,) = b.parameters
            small = b.broadcast(1 / b.convert(turns, F32))
            words, dtype = b.reinterpret(small, DType.I32), F32 if self.operand.is_float else DType.I32
            sums = [b.variable(b.convert(small + n, dtype)) for n in range(SUMS)]
            with b.loop(turns):
                for total in sums:  # Each sum is a factor too, or LLVM would take the product out of the loop.
                    total.value = add_dot(b, total.value, b.reinterpret(total.value, DType.I32), words, self.operand)
            _use(b, sums)
        with module.function(READ, 3) as b:
            address, floats, turns = b.parameters
            memory, sums = b.pointer(address, F32), [b.variable(b.constant(0, F32, b.lanes)) for _ in range(8)]
            # Eight streams at once, since one core's prefetcher can't fill the bus from a single one.
            with b.loop(turns), b.loop(floats // len(sums), step=b.lanes) as at:
                for n, total in enumerate(sums):
                    total.value += memory.load(at + n * (floats // len(sums)))
            _use(b, sums)


def _use(b: Builder, sums: list[StackSlot]) -> None:
    total = sum((x.value for x in sums[1:]), sums[0].value)
    b.result = b.convert(b.reduce_lanes(total, lambda x, y: x + y), DType.I64)
