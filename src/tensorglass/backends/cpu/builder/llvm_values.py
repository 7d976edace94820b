"""LLVM's types, values and constants, each held as its text in the IR."""

import functools
import struct
from collections.abc import Iterable

import numpy as np

from tensorglass.ir.types import DType

LlvmType = str

VOID: LlvmType = "void"
POINTER: LlvmType = "ptr"
HALF: LlvmType = "half"
BFLOAT: LlvmType = "bfloat"
_FLOATS = {DType.F32: "float", DType.F64: "double"}


class LlvmValue:
    """An operand of an instruction: a register such as `%.7`, a global's address or a constant.

    `typed` is its type and then its `text`, as most instructions spell an operand.
    """

    __slots__ = ("is_constant", "text", "type", "typed")

    def __init__(self, type: LlvmType, text: str, is_constant: bool = False) -> None:
        self.type = type
        self.text = text
        self.typed = f"{type} {text}"
        self.is_constant = is_constant


def integer_type(bits: int) -> LlvmType:
    return f"i{bits}"


def vector_type(element: LlvmType, lanes: int) -> LlvmType:
    """Return the type of `lanes` elements in a register. One lane is a scalar."""
    return element if lanes == 1 else f"<{lanes} x {element}>"


def array_type(element: LlvmType, count: int) -> LlvmType:
    return f"[{count} x {element}]"


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> LlvmType:
    """Return the LLVM type of `lanes` elements in a register. A bool is `i1`, and a 16-bit float is an `i16`."""
    return vector_type(_FLOATS.get(dtype) or integer_type(_bits(dtype)), lanes)


@functools.cache
def mangled(dtype: DType, lanes: int) -> str:
    """Spell a type as LLVM does in the name of an overloaded intrinsic, such as `v8f32`."""
    element = f"f{dtype.bits}" if dtype in _FLOATS else llvm_type(dtype)
    return f"v{lanes}{element}" if lanes > 1 else element


def _bits(dtype: DType) -> int:
    return 1 if dtype is DType.BOOL else 8 * dtype.size


def splat(number: float, dtype: DType, lanes: int = 1) -> LlvmValue:
    """Make the constant with `number` in every lane. Floats are rounded to `dtype`, and integers wrap around."""
    element = _literal(number, dtype)
    text = element if lanes == 1 else f"splat ({llvm_type(dtype)} {element})"
    return LlvmValue(llvm_type(dtype, lanes), text, is_constant=True)


def _literal(number: float, dtype: DType) -> str:
    """Spell a scalar. LLVM reads a float of either width exactly from the bits of the equal double."""
    if dtype not in _FLOATS:
        return str(int(number) % (1 << _bits(dtype)))
    rounded = float(number)
    if dtype is DType.F32:
        with np.errstate(over="ignore"):
            rounded = float(np.float32(rounded))
    return f"0x{struct.pack('>d', rounded).hex()}"


@functools.lru_cache(maxsize=1024)
def constant_vector(integers: tuple[int, ...], dtype: DType) -> LlvmValue:
    if len(integers) == 1:
        return splat(integers[0], dtype)
    return LlvmValue(llvm_type(dtype, len(integers)), f"<{listed(splat(x, dtype) for x in integers)}>", True)


def constant_array(numbers: Iterable[float], dtype: DType) -> LlvmValue:
    elements = [splat(x, dtype) for x in numbers]
    return LlvmValue(array_type(llvm_type(dtype), len(elements)), f"[{listed(elements)}]", is_constant=True)


def zeros(type: LlvmType) -> LlvmValue:
    return LlvmValue(type, "zeroinitializer", is_constant=True)


def undefined(type: LlvmType) -> LlvmValue:
    return LlvmValue(type, "undef", is_constant=True)


def global_address(symbol: str) -> LlvmValue:
    """Refer to a function or a global variable."""
    escaped = symbol.replace("\\", "\\5c").replace('"', "\\22")
    return LlvmValue(POINTER, f'@"{escaped}"')


def listed(values: Iterable[LlvmValue]) -> str:
    """Spell values as a call's arguments or an aggregate's elements."""
    return ", ".join([x.typed for x in values])
