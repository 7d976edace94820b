"""What every kernel starts from: its buffers, sizes and scratch space, and a way to report a failed check."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.ir.sizes import Axis, Size, Symbol, binary_atoms_in, interpret, interval, stride_along
from tensorglass.ir.sizes import Variable as SizeVariable
from tensorglass.ir.types import DType
from tensorglass.memory.booking import Registry
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.program.abi import SCRATCH_WORDS, CallField
from tensorglass.schedule.kernels import Access

Positions = Mapping[Axis, Integer]


@dataclass(frozen=True)
class CpuWorkload:
    """What a kernel asks of the runtime."""

    tasks: Size
    work: Size


class KernelFrame:
    """A kernel's view of `abi`'s arguments. It records the symbols that the kernel uses, and what it books."""

    def __init__(self, b: Builder, dtypes: tuple[DType, ...]) -> None:
        call, arguments, self.task, self._thread = b.parameters
        self.b, self._call, self._arguments = b, b.pointer(call), b.pointer(arguments)
        self.buffers = [self._buffer(n, dtype) for n, dtype in enumerate(dtypes)]
        self.symbols: dict[Symbol, Value] = {}
        self.registry = Registry()
        self._registrar = self.registry.registrar()

    def _buffer(self, number: int, dtype: DType) -> Pointer:
        slot, offset = self._arguments[2 * number], self._arguments[2 * number + 1]
        return self.b.pointer(self._call[slot] + offset, dtype)

    def book(self, name: str, count: Size, dtype: DType = DType.F32) -> Pointer:
        """An array of this thread's own, in the arena."""
        self._registrar.book(name, count, dtype.numpy, preferred=ALIGNMENT)
        slot, offset, share = (self._arguments[n - SCRATCH_WORDS * len(self.registry)] for n in range(SCRATCH_WORDS))
        return self.b.pointer(self._call[slot] + offset + self._thread * share, dtype)

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """What a part of the kernel books goes under its name."""
        outer, self._registrar = self._registrar, self._registrar.nested(name)
        yield
        self._registrar = outer

    def size(self, size: Size, positions: Positions | None = None) -> Integer:
        if isinstance(size, int):
            return size

        def value_of(variable: SizeVariable) -> Integer:
            if isinstance(variable, Axis):
                return (positions or {})[variable]
            assert isinstance(variable, Symbol)
            return self._symbol(variable)

        b = self.b
        # Unsigned division is quicker, and right whenever no dividend can be negative.
        divide = self._floor_divide if _may_divide_negatives(size) else lambda x, y: b.binary("//", x, b.maximum(y, 1))
        result: Integer = interpret(size, value_of, {"div": divide, "max": b.maximum, "min": b.minimum})
        return result

    def _floor_divide(self, x: Any, y: Any) -> Value:
        b, divisor = self.b, self.b.maximum(y, 1)
        return b.binary("quotient", b.where(b.binary("<", x, 0), x - divisor + 1, x), divisor)

    def _symbol(self, symbol: Symbol) -> Value:
        if symbol not in self.symbols:
            with self.b.at_entry():
                words = self.b.pointer(self.b.parameters[1])
                self.symbols[symbol] = words[2 * len(self.buffers) + len(self.symbols)]
        return self.symbols[symbol]

    def at(self, access: Access, positions: Positions) -> Pointer:
        return self.buffers[access.buffer] + self.size(access.offset, positions)

    def stride(self, access: Access, axis: Axis) -> Integer:
        stride = stride_along(access.offset, axis)
        assert stride is not None, "the schedule copies operands that have no even stride"
        return self.size(stride)

    def split_task(self, *counts: Size) -> list[Value]:
        """The task's number as an index over `counts`, the last varying fastest."""
        return self.split(self.task, *counts)

    def split(self, number: Value, *counts: Size) -> list[Value]:
        rest, index = number, []
        for count in reversed(counts[1:]):
            index.append(rest % self.size(count))
            rest = rest // self.size(count)
        return [rest, *reversed(index)]

    def fail_if(self, bad: Value, check: int, value: Value, limit: Integer) -> None:
        """If any lane is bad, report the first such lane of `value` and end the task."""
        b = self.b
        with b.when(b.any(bad), likely=False):
            with b.when(self._call.compare_exchange(CallField.FAULT, 0, check + 1)):
                lanes = b.where(bad, b.lane_indices(), b.lanes) if value.lanes > 1 else b.constant(0)
                self._call[CallField.FAULT_VALUE] = b.convert(
                    b.lane(value, b.reduce_lanes(lanes, b.minimum)), DType.I64
                )
                self._call[CallField.FAULT_LIMIT] = limit
            b.return_early()


def _may_divide_negatives(size: Size) -> bool:
    return any(call.function == "div" and interval(call.left)[0] < 0 for call in binary_atoms_in(size))
