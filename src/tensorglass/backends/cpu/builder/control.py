"""Variables, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tensorglass.backends.cpu.builder.values import Arithmetic, Integer, Mask, Operand, Value
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.types import DType


class StackSlot:
    """A value that can be assigned in loops and branches. It lives in a register."""

    def __init__(self, b: Control, initial: Value) -> None:
        self.b, self.dtype, self.lanes = b, initial.dtype, initial.lanes
        self._slot = b.allocate(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.b, self.b.ir.load(self._slot), self.dtype, self.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self.b.ir.store(self.b.value(new, self.dtype, self.lanes).raw, self._slot)


class Control(Arithmetic):
    def __init__(self, target: CpuTarget, function: Any) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block())
        super().__init__(target, ir.IRBuilder(function.append_basic_block()))
        self._entry.position_before(self._entry.branch(self.ir.block))

    def allocate(self, type: Any, count: int | None = None) -> Any:
        return self._entry.alloca(type, count)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit the block at the function's start, so that its values can be used anywhere."""
        here, self.ir = self.ir, self._entry
        yield
        self.ir = here

    def variable(self, initial: Value | int) -> StackSlot:
        return StackSlot(self, initial if isinstance(initial, Value) else self.constant(initial))

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.ir.if_then(condition.raw, likely):
            yield

    def if_else(self, condition: Value) -> Any:
        """`with b.if_else(c) as (then, otherwise)`, and then a `with` block for each."""
        return self.ir.if_else(condition.raw)

    @contextmanager
    def loop(self, stop: Integer, start: Integer = 0, step: int = 1) -> Iterator[Value]:
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield self.constant(start)
            return
        counter = self.variable(start)
        with self.when(self.binary("<", start, stop)), self.forever() as break_if:
            position = counter.value
            yield position
            counter.value = following = Value(
                self, self.ir.add(position.raw, self.constant(step).raw, flags=["nsw"]), DType.I64
            )
            break_if(following >= stop)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """Repeat the block. It is given a function that leaves the loop if a condition holds."""
        head, after = self.ir.append_basic_block(), self.ir.append_basic_block()

        def break_if(condition: Value) -> None:
            rest = self.ir.append_basic_block()
            self.ir.cbranch(condition.raw, after, rest)
            self.ir.position_at_end(rest)

        self.ir.branch(head)
        self.ir.position_at_end(head)
        yield break_if
        self.ir.branch(head)
        self.ir.position_at_end(after)

    def vectors(self, stop: Integer, start: Integer = 0, ragged: bool = True) -> Iterator[tuple[Value, Mask]]:
        """Emit the caller's loop body for the whole vectors in `start..stop`, then again, masked, for the rest.

        `start` is a multiple of the width. With `ragged=False` the caller promises that `stop` is one too.
        """
        rest = stop % self.lanes if ragged else 0
        if not (isinstance(stop, int) and stop < self.lanes):
            with self.loop(stop - rest, start, self.lanes) as position:
                yield position, None
        if not (isinstance(rest, int) and rest == 0):
            with self.when(self.binary(">", rest, 0)):
                yield self.value(stop - rest), self.first_lanes(rest)

    def return_early(self) -> None:
        """Return early. This must end a `when` block."""
        self.ir.ret(self.constant(0).raw)
