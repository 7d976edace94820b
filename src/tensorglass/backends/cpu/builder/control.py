"""The builder's structured control flow: branches, loops and mutable variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tensorglass.backends.cpu.builder.llvm_values import LlvmType, LlvmValue
from tensorglass.backends.cpu.builder.llvm_writer import FunctionWriter, InstructionWriter, ModuleWriter
from tensorglass.backends.cpu.builder.regions import Region
from tensorglass.backends.cpu.builder.values import Arithmetic, Integer, Mask, Operand, Value
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.types import DType


class StackSlot:
    """A mutable variable of the generated code, which can be assigned in loops and branches.

    It is an `alloca` that LLVM promotes to a register. Reading `value` emits a load, and assigning it a store.
    """

    def __init__(self, b: StructuredControl, initial: Value) -> None:
        self.b = b
        self.dtype = initial.dtype
        self.lanes = initial.lanes
        self._type = initial.raw.type
        self._slot = b.allocate(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.b, self.b.ir.load(self._type, self._slot, is_aligned=True), self.dtype, self.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self.b.ir.store(self.b.value(new, self.dtype, self.lanes).raw, self._slot, is_aligned=True)


class StructuredControl(Arithmetic):
    """The part of the builder that emits branches and loops. Each is a `with` or `for` statement in Python."""

    def __init__(self, target: CpuTarget, module_writer: ModuleWriter, function: FunctionWriter) -> None:
        self._entry = InstructionWriter(function, function.append_block())
        super().__init__(target, module_writer, InstructionWriter(function, function.append_block()))
        self._entry.jump(self.ir.block)

    def allocate(self, type: LlvmType, count: int = 1) -> LlvmValue:
        """Emit an `alloca` in the function's entry block."""
        return self._entry.allocate(type, count)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit the `with` body in the function's entry block, so that its values can be used anywhere."""
        here = (self.ir, self.nest)
        self.ir = self._entry
        self.nest = self.nest[:1]
        yield
        self.ir, self.nest = here

    @contextmanager
    def _region(
        self, blocks: AbstractContextManager[Any], preheader: InstructionWriter | None = None
    ) -> Iterator[None]:
        """Emit the `with` body as a new region, inside the basic blocks that the context `blocks` opens."""
        with blocks:
            self.nest.append(Region(len(self.nest), preheader))
            yield
            self.nest.pop()

    @contextmanager
    def vectors_of(self, lanes: int) -> Iterator[None]:
        """Emit the `with` body with vectors of `lanes` elements, which LLVM splits over as many registers as needed."""
        native = self.lanes
        self.lanes = lanes
        yield
        self.lanes = native

    def variable(self, initial: Value | int) -> StackSlot:
        return StackSlot(self, initial if isinstance(initial, Value) else self.constant(initial))

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """Emit the `with` body so that it runs only if `condition` holds. `likely` is a branch hint."""
        with self._region(self.ir.if_then(condition.raw, likely)):
            yield

    @contextmanager
    def if_else(self, condition: Value) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
        """Emit a two-way branch: write `with b.if_else(c) as (then, otherwise)`, and inside it a `with` for each."""
        with self.ir.if_else(condition.raw) as (then, otherwise):
            yield self._region(then), self._region(otherwise)

    @contextmanager
    def loop(self, stop: Integer, start: Integer = 0, step: int = 1) -> Iterator[Value]:
        """Emit the `with` body as a loop over `range(start, stop, step)`, and give it the counter.

        A loop that is known to run exactly once becomes straight-line code.
        """
        first = self.value(start).known
        end = self.value(stop).known
        always_runs = False
        if first is not None and end is not None:
            if first < end <= first + step:
                yield self.constant(first)
                return
            always_runs = first < end
        counter = self.variable(start)
        guard = nullcontext() if always_runs else self.when(self.binary("<", start, stop))
        with guard, self.forever() as break_if:
            position = counter.value
            yield position
            incremented = self.ir.binary("add nsw", position.raw, self.constant(step).raw)
            following = Value(self, incremented, DType.I64)
            counter.value = following
            break_if(following >= stop)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """Emit the `with` body as an endless loop, and give it a function `break_if(condition)` that exits the loop."""
        head = self.ir.function.append_block()
        after = self.ir.function.append_block()

        def break_if(condition: Value) -> None:
            rest = self.ir.function.append_block()
            self.ir.branch(condition.raw, after, rest)
            self.ir.block = rest

        preheader = InstructionWriter(self.ir.function, self.ir.block)
        self.ir.jump(head)
        self.ir.block = head
        with self._region(nullcontext(), preheader):
            yield break_if
        self.ir.jump(head)
        self.ir.block = after

    def vectors(self, stop: Integer, start: Integer = 0, has_tail: bool = True) -> Iterator[tuple[Value, Mask]]:
        """Emit the caller's `for` body as a vectorized loop over `start..stop`, yielding a position and a mask.

        The body is emitted up to twice: in a loop over the full vectors, with no mask, and then masked for the tail.
        `start` is a multiple of the vector width. With `has_tail=False` the caller promises that `stop` is one too.
        """
        tail = stop % self.lanes if has_tail else 0
        if not (isinstance(stop, int) and stop < self.lanes):
            with self.loop(stop - tail, start, self.lanes) as position:
                yield position, None
        if not (isinstance(tail, int) and tail == 0):
            with self.when(self.binary(">", tail, 0)):
                yield self.value(stop - tail), self.first_lanes(tail)

    def return_early(self, result: Integer = 0) -> None:
        """Emit a return from the function. This must be the last thing in a `when` block."""
        self.ir.ret(self.value(result).raw)
