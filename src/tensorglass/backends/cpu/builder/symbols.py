"""The addresses of a module's symbols: functions, other modules' data, constant text and thread-local memory."""

import hashlib
from typing import Any

from llvmlite import ir

from tensorglass.backends.cpu.builder.function import Builder
from tensorglass.backends.cpu.builder.values import Value, llvm_type
from tensorglass.ir.types import DType


def address_of(b: Builder, symbol: str) -> Value:
    """Give the address of a symbol of this module, or else of data that another one defines."""
    if symbol not in b.module.ir.globals:
        ir.GlobalVariable(b.module.ir, llvm_type(DType.U8), symbol)
    return Value(b, b.ir.ptrtoint(b.module.ir.globals[symbol], llvm_type(DType.I64)), DType.I64)


def constant_text(b: Builder, text: str) -> Value:
    """Give the address of a C string."""
    contents = text.encode() + b"\0"
    symbol = f"text_{hashlib.sha256(contents).hexdigest()[:16]}"
    if symbol not in b.module.ir.globals:
        variable = _define_bytes(b, symbol, len(contents), bytearray(contents))
        variable.linkage = "private"
        variable.global_constant = True
    return address_of(b, symbol)


def thread_local_bytes(b: Builder, symbol: str, size: int) -> Value:
    """Define `size` zeroed bytes that each thread has for itself, and give the address of this thread's."""
    variable = _define_bytes(b, symbol, size, None)
    variable.linkage = "internal"
    variable.storage_class = "thread_local"
    return address_of(b, symbol)


def _define_bytes(b: Builder, symbol: str, size: int, contents: bytearray | None) -> Any:
    array = ir.ArrayType(llvm_type(DType.U8), size)
    variable = ir.GlobalVariable(b.module.ir, array, symbol)
    variable.initializer = ir.Constant(array, contents)
    return variable
