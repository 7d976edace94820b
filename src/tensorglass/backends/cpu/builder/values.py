"""Scalars and vectors in registers, and arithmetic on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.types import DType


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """A bool is one bit in a register, and a 16-bit float is carried as its bits."""
    floats = {DType.F32: ir.FloatType(), DType.F64: ir.DoubleType()}
    element = floats.get(dtype) or ir.IntType(1 if dtype is DType.BOOL else 8 * dtype.size)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def mangled(dtype: DType, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + str(llvm_type(dtype).intrinsic_name)


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.b.binary(name, other, self) if reflected else self.b.binary(name, self, other)

    return method


class Value:
    """One element, or a vector of `lanes`. Numbers and scalars that meet a vector are spread over it."""

    __slots__ = ("b", "dtype", "lanes", "raw")

    def __init__(self, b: Arithmetic, raw: Any, dtype: DType, lanes: int = 1) -> None:
        self.b, self.raw, self.dtype, self.lanes = b, raw, dtype, lanes

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    # These two are for counters: neither side may be negative.
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")

    def __neg__(self) -> Value:
        return Value(self.b, self.b.ir.fneg(self.raw), self.dtype, self.lanes) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("A generated value has no truth while compiling. Use `when` or `where`.")


Operand = Value | float
Integer = Value | int
Mask = Value | None  # None means every lane.

_FLOAT_INSTRUCTIONS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_INTEGER_INSTRUCTIONS = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "|": "or_", "^": "xor", "<<": "shl"}
_INTEGER_INSTRUCTIONS |= {"//": "udiv", "%": "urem", ">>": "ashr", "quotient": "sdiv"}


class Arithmetic:
    """The instructions that touch neither memory nor control flow. Floats follow IEEE 754: no flag loosens them."""

    def __init__(self, target: CpuTarget, builder: Any) -> None:
        self.target, self.lanes, self.ir = target, target.isa.lanes, builder

    def constant(self, value: float, dtype: DType = DType.I64, lanes: int = 1) -> Value:
        if dtype is DType.F32:
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        kind = llvm_type(dtype)
        element = ir.Constant(kind, int(value) % 2**kind.width if isinstance(kind, ir.IntType) else float(value))
        raw = element if lanes == 1 else ir.Constant(llvm_type(dtype, lanes), [element] * lanes)
        return Value(self, raw, dtype, lanes)

    def value(self, x: Operand, dtype: DType = DType.I64, lanes: int = 1) -> Value:
        if not isinstance(x, Value):
            return self.constant(x, dtype, lanes)
        if x.dtype is not dtype or x.lanes not in (1, lanes):
            raise TypeError(f"expected {lanes} lanes of {dtype}, not {x.lanes} of {x.dtype}")
        if x.lanes == lanes:
            return x
        first = self.ir.insert_element(ir.Constant(llvm_type(dtype, lanes), ir.Undefined), x.raw, self.constant(0).raw)
        return self.shuffle(Value(self, first, dtype, lanes), None, [0] * lanes)

    def broadcast(self, x: Value) -> Value:
        return self.value(x, x.dtype, self.lanes)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        dtype = values[0].dtype if values else DType.I64
        return [self.value(x, dtype, max([lanes, *(v.lanes for v in values)])) for x in operands]

    def lane_indices(self, dtype: DType = DType.I64) -> Value:
        return Value(self, ir.Constant(llvm_type(dtype, self.lanes), list(range(self.lanes))), dtype, self.lanes)

    def first_lanes(self, count: Integer) -> Value:
        """A mask of the first `count` lanes."""
        return self.lane_indices(DType.I32) < self.convert(self.minimum(count, self.lanes), DType.I32)

    def binary(self, name: str, left: Operand, right: Operand) -> Value:
        x, y = self.unify(left, right)
        dtype = x.dtype
        if name in ("<", "<=", ">", ">=", "=="):
            integer = self.ir.icmp_signed if dtype.is_signed else self.ir.icmp_unsigned
            compare = self.ir.fcmp_ordered if dtype.is_float else integer
            return Value(self, compare(name, x.raw, y.raw), DType.BOOL, x.lanes)
        instruction = (_FLOAT_INSTRUCTIONS if dtype.is_float else _INTEGER_INSTRUCTIONS)[name]
        return Value(self, getattr(self.ir, instruction)(x.raw, y.raw), dtype, x.lanes)

    def equal(self, x: Operand, y: Operand) -> Value:
        return self.binary("==", x, y)

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        x, y = self.unify(then, otherwise, lanes=condition.lanes)
        return Value(self, self.ir.select(condition.raw, x.raw, y.raw), x.dtype, x.lanes)

    def maximum(self, x: Operand, y: Operand) -> Value:
        """If either is NaN, this is `y`. That is one instruction on x86."""
        return self.where(self.binary(">", x, y), x, y)

    def minimum(self, x: Operand, y: Operand) -> Value:
        return self.where(self.binary("<", x, y), x, y)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        """`x * y + z`, rounded once on machines that can."""
        return self.intrinsic("fmuladd", x, y, z)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        values = self.unify(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        raw = self.call_raw(f"llvm.{name}.{mangled(dtype, lanes)}", llvm_type(dtype, lanes), [x.raw for x in values])
        return Value(self, raw, dtype, lanes)

    def library_call(self, name: str, *operands: Value) -> Value:
        """Call the C library's function of floats on each lane."""
        values = self.unify(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        symbol = name + "f" * (dtype is DType.F32)
        result = self.constant(0, dtype, lanes).raw
        for lane in range(lanes):
            element = self.call_raw(symbol, llvm_type(dtype), [self.lane(x, lane).raw for x in values])
            result = self.ir.insert_element(result, element, self.constant(lane).raw) if lanes > 1 else element
        return Value(self, result, dtype, lanes)

    def call_raw(self, symbol: str, returns: Any, arguments: Sequence[Any]) -> Any:
        function = self.ir.module.globals.get(symbol)
        if function is None:
            function = ir.Function(self.ir.module, ir.FunctionType(returns, [x.type for x in arguments]), symbol)
        return self.ir.call(function, arguments)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return Value(self, self.ir.bitcast(x.raw, llvm_type(dtype, x.lanes)), dtype, x.lanes)

    def convert(self, x: Value, dtype: DType) -> Value:
        """Convert as C does. A float that no integer holds gives the lowest one, as PyTorch does on x86."""
        source, to = x.dtype, llvm_type(dtype, x.lanes)
        if source is dtype:
            return x
        if dtype is DType.BOOL:
            return ~self.equal(x, 0)
        if source.is_float and dtype.is_float:
            raw = (self.ir.fpext if dtype.size > source.size else self.ir.fptrunc)(x.raw, to)
        elif source.is_float:
            wide = DType.I64 if dtype in (DType.I64, DType.U8) else DType.I32
            whole = Value(self, self.ir.fptosi(x.raw, llvm_type(wide, x.lanes)), wide, x.lanes)
            lowest = wide.limits[0]
            return self.convert(self.where(self.intrinsic("fabs", x) < -lowest, whole, lowest), dtype)
        elif dtype.is_float:
            raw = (self.ir.sitofp if source.is_signed else self.ir.uitofp)(x.raw, to)
        elif dtype.size < source.size:
            raw = self.ir.trunc(x.raw, to)
        elif dtype.size == source.size and source is not DType.BOOL:
            raw = x.raw
        else:
            raw = (self.ir.sext if source.is_signed else self.ir.zext)(x.raw, to)
        return Value(self, raw, dtype, x.lanes)

    def lane(self, x: Value, number: Integer) -> Value:
        return x if x.lanes == 1 else Value(self, self.ir.extract_element(x.raw, self.value(number).raw), x.dtype)

    def shuffle(self, x: Value, y: Value | None, picks: Sequence[int]) -> Value:
        """Pick lanes from `x` followed by `y`."""
        order = ir.Constant(llvm_type(DType.I32, len(picks)), list(picks))
        return Value(self, self.ir.shuffle_vector(x.raw, x.raw if y is None else y.raw, order), x.dtype, len(picks))

    def reduce_lanes(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        while x.lanes > 2:
            half = x.lanes // 2
            x = combine(self.shuffle(x, None, range(half)), self.shuffle(x, None, range(half, x.lanes)))
        return combine(self.lane(x, 0), self.lane(x, 1)) if x.lanes == 2 else x

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        symbol = f"llvm.vector.reduce.or.{mangled(DType.BOOL, mask.lanes)}"
        return Value(self, self.call_raw(symbol, llvm_type(DType.BOOL), [mask.raw]), DType.BOOL)

    def opaque(self, mask: Value) -> Value:
        """The same mask, of which LLVM then knows nothing."""
        bits, word = ir.IntType(mask.lanes), llvm_type(DType.I64)
        given = self.ir.zext(self.ir.bitcast(mask.raw, bits), word)
        same = self.ir.asm(ir.FunctionType(word, [word]), "", "=r,0", [given], side_effect=False)
        return Value(self, self.ir.bitcast(self.ir.trunc(same, bits), mask.raw.type), DType.BOOL, mask.lanes)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square of vectors, by interleaving the upper half with the lower once per bit of the width."""
        lanes, half = len(rows), len(rows) // 2
        zips = [[start + n // 2 + n % 2 * lanes for n in range(lanes)] for start in (0, half)]
        for _ in range(lanes.bit_length() - 1):
            rows = [self.shuffle(rows[n], rows[n + half], picks) for n in range(half) for picks in zips]
        return list(rows)
