"""Modules, functions and calls. Every parameter is a 64-bit integer, which may be an address."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tensorglass.backends.cpu.builder.control import Control
from tensorglass.backends.cpu.builder.pointers import POINTER, Pointer
from tensorglass.backends.cpu.builder.values import Integer, Value, llvm_type
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.types import DType

_WORD = llvm_type(DType.I64)


class _Attributes(ir.FunctionAttributes):  # type: ignore[misc]
    # Without the two widths LLVM splits 512-bit vectors in halves. llvmlite has no call that sets such attributes.
    _known = frozenset(["nounwind", '"min-legal-vector-width"="512"', '"prefer-vector-width"="512"'])


class Module:
    """One object file in the making. `helpers` are the functions that it calls and that other modules define."""

    def __init__(self, target: CpuTarget) -> None:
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


class Builder(Control):
    def __init__(self, module: Module, function: Any) -> None:
        super().__init__(module.target, function)
        self.module, self.result = module, self.constant(0)
        self.parameters = [Value(self, argument, DType.I64) for argument in function.args]

    def stack_array(self, dtype: DType, count: int) -> Pointer:
        slot = self.allocate(llvm_type(dtype), count)
        slot.type = POINTER  # llvmlite would otherwise insist on the element's type in every access.
        return Pointer(self, slot, dtype)

    def pointer(self, address: Value, dtype: DType = DType.I64) -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.raw, POINTER), dtype)

    def call(self, callee: Helper | Value | str, *arguments: Integer | Pointer) -> Value:
        """Call a helper, an address, or a function of this module or of the C library."""
        raws = [(x.address if isinstance(x, Pointer) else self.value(x)).raw for x in arguments]
        if isinstance(callee, Value):
            function = self.ir.inttoptr(callee.raw, ir.FunctionType(_WORD, [_WORD] * len(raws)).as_pointer())
            return Value(self, self.ir.call(function, raws), DType.I64)
        if isinstance(callee, Helper):
            self.module.helpers[callee] = None
        return Value(self, self.call_raw(callee if isinstance(callee, str) else callee.symbol, _WORD, raws), DType.I64)

    def global_word(self, symbol: str) -> Pointer:
        """A word that this module's functions share."""
        if symbol not in self.module.ir.globals:
            variable = ir.GlobalVariable(self.module.ir, _WORD, symbol)
            variable.linkage, variable.initializer = "internal", self.constant(0).raw
        return self.pointer(Value(self, self.ir.ptrtoint(self.module.ir.globals[symbol], _WORD), DType.I64))

    def set_jump(self, buffer: Pointer) -> Value:
        """C's `_setjmp`."""
        result = self.call("_setjmp", buffer)
        self.module.ir.globals["_setjmp"].attributes.add("returns_twice")
        return self.convert(result, DType.I32)

    def compiler_barrier(self) -> None:
        """Stop LLVM from moving loads up past this point. It emits nothing."""
        self.ir.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.target.architecture == "x86_64":
            self.call_raw("llvm.x86.sse2.pause", ir.VoidType(), [])
        else:  # Arm's `yield` takes no time on most cores, while a barrier takes about as long as x86's pause.
            self.call_raw("llvm.aarch64.isb", ir.VoidType(), [self.constant(15, DType.I32).raw])
