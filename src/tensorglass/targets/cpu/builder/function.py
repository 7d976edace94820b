"""Functions and control flow. Every parameter is a 64-bit integer, which may be an address."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tensorglass.ir.types import DType
from tensorglass.targets.cpu.builder.pointers import POINTER, Pointer
from tensorglass.targets.cpu.builder.values import Arithmetic, Integer, Mask, Operand, Value, llvm_type
from tensorglass.targets.cpu.isa import Target

_WORD = llvm_type(DType.I64)


class _Attributes(ir.FunctionAttributes):  # type: ignore[misc]
    # Without the two widths LLVM splits 512-bit vectors in halves. llvmlite has no call that sets such attributes.
    _known = frozenset(["nounwind", '"min-legal-vector-width"="512"', '"prefer-vector-width"="512"'])


class Module:
    """One object file in the making. `helpers` are the functions that it calls and that other modules define."""

    def __init__(self, target: Target) -> None:
        self.target, self.ir = target, ir.Module()
        self.helpers: dict[Helper, None] = {}
        self._text: str | None = None

    def text(self) -> str:
        """The finished module's IR."""
        self._text = self._text or str(self.ir)
        return self._text

    def rename(self, old: str, new: str) -> None:
        self._text = self.text().replace(f'@"{old}"', f'@"{new}"')

    @contextmanager
    def function(self, symbol: str, parameters: int) -> Iterator[Builder]:
        function = ir.Function(self.ir, ir.FunctionType(_WORD, [_WORD] * parameters), symbol)
        function.attributes = _Attributes(_Attributes._known)
        b = Builder(self, function)
        yield b
        b.ir.ret(b.result.raw)


class Helper:
    """A function that kernels share. It is compiled once for each distinct value of the subclass's fields."""

    @property
    def symbol(self) -> str:
        raise NotImplementedError

    def define(self, module: Module) -> None:
        raise NotImplementedError


class Variable:
    """A value that can be assigned in loops and branches. It lives in a register."""

    def __init__(self, b: Builder, initial: Value) -> None:
        self.b, self.dtype, self.lanes = b, initial.dtype, initial.lanes
        self._slot = b.allocate(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.b, self.b.ir.load(self._slot), self.dtype, self.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self.b.ir.store(self.b.value(new, self.dtype, self.lanes).raw, self._slot)


class Builder(Arithmetic):
    def __init__(self, module: Module, function: Any) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block())
        super().__init__(module.target, ir.IRBuilder(function.append_basic_block()))
        self._entry.position_before(self._entry.branch(self.ir.block))
        self.module, self.result = module, self.constant(0)
        self.parameters = [Value(self, argument, DType.I64) for argument in function.args]

    def allocate(self, type: Any, count: int | None = None) -> Any:
        return self._entry.alloca(type, count)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit the block at the function's start, so that its values can be used anywhere."""
        here, self.ir = self.ir, self._entry
        yield
        self.ir = here

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self, initial if isinstance(initial, Value) else self.constant(initial))

    def stack_array(self, dtype: DType, count: int) -> Pointer:
        slot = self.allocate(llvm_type(dtype), count)
        slot.type = POINTER  # llvmlite would otherwise insist on the element's type in every access.
        return Pointer(self, slot, dtype)

    def pointer(self, address: Value, dtype: DType = DType.I64) -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.raw, POINTER), dtype)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.ir.if_then(condition.raw, likely):
            yield

    def either(self, condition: Value) -> Any:
        """`with b.either(c) as (then, otherwise)`, and then a `with` block for each."""
        return self.ir.if_else(condition.raw)

    @contextmanager
    def loop(self, stop: Integer, start: Integer = 0, step: int = 1) -> Iterator[Value]:
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield self.constant(start)
            return
        counter = self.variable(start)
        with self.when(self.binary("<", start, stop)), self.forever() as leave_if:
            position = counter.value
            yield position
            counter.value = following = Value(
                self, self.ir.add(position.raw, self.constant(step).raw, flags=["nsw"]), DType.I64
            )
            leave_if(following >= stop)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """Repeat the block. It is given a function that leaves the loop if a condition holds."""
        head, after = self.ir.append_basic_block(), self.ir.append_basic_block()

        def leave_if(condition: Value) -> None:
            rest = self.ir.append_basic_block()
            self.ir.cbranch(condition.raw, after, rest)
            self.ir.position_at_end(rest)

        self.ir.branch(head)
        self.ir.position_at_end(head)
        yield leave_if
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

    def leave(self) -> None:
        """Return early. This must end a `when` block."""
        self.ir.ret(self.constant(0).raw)

    def call(self, callee: Helper | Value | str, *arguments: Integer | Pointer) -> Value:
        """Call a helper, an address, or a function of this module or of the C library."""
        raws = [(x.address if isinstance(x, Pointer) else self.value(x)).raw for x in arguments]
        if isinstance(callee, Value):
            function = self.ir.inttoptr(callee.raw, ir.FunctionType(_WORD, [_WORD] * len(raws)).as_pointer())
            return Value(self, self.ir.call(function, raws), DType.I64)
        if isinstance(callee, Helper):
            self.module.helpers[callee] = None
        return Value(self, self.call_raw(callee if isinstance(callee, str) else callee.symbol, _WORD, raws), DType.I64)

    def keep_order(self) -> None:
        """Stop LLVM from moving loads up past this point. It emits nothing."""
        self.ir.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.target.architecture == "x86_64":
            self.call_raw("llvm.x86.sse2.pause", ir.VoidType(), [])
        else:  # Arm's `yield` takes no time on most cores, while a barrier takes about as long as x86's pause.
            self.call_raw("llvm.aarch64.isb", ir.VoidType(), [self.constant(15, DType.I32).raw])
