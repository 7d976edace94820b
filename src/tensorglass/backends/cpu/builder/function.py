"""LLVM modules, their functions, and calls. Every parameter and result is a 64-bit integer, or an address as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorglass.backends.cpu.builder.control import StructuredControl
from tensorglass.backends.cpu.builder.llvm_values import POINTER, VOID, constant_array, global_address, llvm_type, zeros
from tensorglass.backends.cpu.builder.llvm_writer import FunctionWriter, ModuleWriter
from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Integer, Value
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.types import DType

_WORD = llvm_type(DType.I64)
# Without the two widths LLVM splits 512-bit vectors in halves.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Module:
    """An LLVM module under construction, which becomes one object file.

    `helpers` is the ordered set of the functions that it calls and that other modules define.
    """

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.writer = ModuleWriter()
        self.helpers: dict[Helper, None] = {}
        self._text: str | None = None
        self._builders: list[Builder] = []

    def has(self, symbol: str) -> bool:
        """Tell whether the unfinished module defines or declares `symbol`."""
        return symbol in self.writer.globals

    def text(self) -> str:
        """Return the module's IR as text. Only the text is kept, so the module must be finished."""
        if self._text is None:
            self._text = self.writer.text()
            self.writer.globals.clear()
            while self._builders:
                self._builders.pop().dismantle()
        return self._text

    def rename(self, old: str, new: str) -> None:
        """Rename a function in the finished module's text."""
        self._text = self.text().replace(global_address(old).text, global_address(new).text)

    @contextmanager
    def function(self, symbol: str, parameters: int) -> Iterator[Builder]:
        """Define a function whose body the `with` block emits. The function returns the builder's `result`."""
        b = Builder(self, self.writer.define_function(symbol, _WORD, [_WORD] * parameters, _ATTRIBUTES))
        self._builders.append(b)
        yield b
        b.ir.ret(b.result.raw)


class Helper:
    """A generated function that kernels share, such as a microkernel, in an object file of its own.

    A subclass is a frozen dataclass. It is compiled once for each `symbol`, which must therefore encode its fields.
    """

    @property
    def symbol(self) -> str:
        raise NotImplementedError

    def define(self, module: Module) -> None:
        """Emit the function into `module`."""
        raise NotImplementedError


class Builder(StructuredControl):
    """The emitter of one function's body. It adds parameters, pointers and calls to arithmetic and control flow."""

    def __init__(self, module: Module, function: FunctionWriter) -> None:
        super().__init__(module.target, module.writer, function)
        self.module = module
        self.result = self.constant(0)
        self.parameters = [Value(self, argument, DType.I64) for argument in function.parameters]

    def dismantle(self) -> None:
        """Break the reference cycles between the finished function's builder and its values, which frees them at once.

        Left to the garbage collector, they would be scanned first, and would add megabytes to the heap for good.
        """
        vars(self).clear()

    def stack_array(self, dtype: DType, count: int) -> Pointer:
        return Pointer(self, self.allocate(llvm_type(dtype), count), dtype)

    def pointer(self, address: Value, dtype: DType = DType.I64) -> Pointer:
        return Pointer(self, self.ir.cast("inttoptr", address.raw, POINTER), dtype)

    def call(self, callee: Helper | Value | str, *arguments: Integer | Pointer) -> Value:
        """Call a helper, an address, or a function of this module or of the C library."""
        raws = [self._as_word(x).raw for x in arguments]
        if isinstance(callee, Value):
            function = self.pointer(callee).raw
            return Value(self, self.ir.call(function, _WORD, raws), DType.I64)
        if isinstance(callee, Helper):
            self.module.helpers[callee] = None
        symbol = callee.symbol if isinstance(callee, Helper) else callee
        return Value(self, self.call_raw(symbol, _WORD, raws), DType.I64)

    def _as_word(self, argument: Integer | Pointer) -> Value:
        return argument.address if isinstance(argument, Pointer) else self.value(argument)

    def global_word(self, symbol: str) -> Pointer:
        """Return a pointer to a 64-bit global that is private to this module, defining it as zero on first use."""
        if not self.module.has(symbol):
            self.module_writer.define_variable(symbol, "internal global", zeros(_WORD))
        return Pointer(self, global_address(symbol), DType.I64)

    def constant_array(self, symbol: str, values: Sequence[float], dtype: DType) -> Pointer:
        """Return a pointer to a read-only array that is private to this module, defining it on first use."""
        if not self.module.has(symbol):
            self.module_writer.define_variable(symbol, "internal constant", constant_array(values, dtype))
        return Pointer(self, global_address(symbol), dtype)

    def set_jump(self, buffer: Pointer) -> Value:
        """Call C's `_setjmp`, and tell LLVM that it returns twice."""
        if not self.module.has("_setjmp"):
            self.module_writer.declare_function("_setjmp", _WORD, [_WORD], "returns_twice")
        return self.convert(self.call("_setjmp", buffer), DType.I32)

    def compiler_barrier(self) -> None:
        """Stop LLVM from moving loads up past this point. The barrier costs no instruction."""
        self.ir.empty_assembly("~{memory}", VOID, [], has_side_effects=True)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.target.architecture == "x86_64":
            self.call_raw("llvm.x86.sse2.pause", VOID, [])
        else:  # Arm's `yield` takes no time on most cores, while a barrier takes about as long as x86's pause.
            self.call_raw("llvm.aarch64.isb", VOID, [self.constant(15, DType.I32).raw])
