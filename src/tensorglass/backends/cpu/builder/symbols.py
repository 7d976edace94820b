"""The addresses of a module's symbols: functions, other modules' data, constant text and thread-local memory."""

import hashlib

from tensorglass.backends.cpu.builder.function import Builder
from tensorglass.backends.cpu.builder.llvm_values import array_type, constant_array, global_address, llvm_type, zeros
from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Value
from tensorglass.ir.types import DType


def address_of(b: Builder, symbol: str) -> Value:
    """Give the address of a symbol of this module, or else of data that another one defines."""
    if not b.module.has(symbol):
        b.module_writer.declare_variable(symbol, llvm_type(DType.U8))
    return Pointer(b, global_address(symbol), DType.U8).address


def constant_text(b: Builder, text: str) -> Value:
    """Give the address of a C string."""
    contents = text.encode() + b"\0"
    symbol = f"text_{hashlib.sha256(contents).hexdigest()[:16]}"
    if not b.module.has(symbol):
        b.module_writer.define_variable(symbol, "private constant", constant_array(contents, DType.U8))
    return address_of(b, symbol)


def thread_local_bytes(b: Builder, symbol: str, size: int) -> Value:
    """Define `size` zeroed bytes that each thread has for itself, and give the address of this thread's."""
    b.module_writer.define_variable(
        symbol, "internal thread_local global", zeros(array_type(llvm_type(DType.U8), size))
    )
    return address_of(b, symbol)
