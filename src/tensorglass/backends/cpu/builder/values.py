"""Typed SSA values, scalar or vector, and the builder's arithmetic, conversions and shuffles on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.backends.cpu.builder.llvm_values import (
    LlvmType,
    LlvmValue,
    constant_vector,
    global_address,
    integer_type,
    llvm_type,
    mangled,
    splat,
    undefined,
)
from tensorglass.backends.cpu.builder.llvm_writer import InstructionWriter, ModuleWriter
from tensorglass.backends.cpu.builder.regions import Region, outermost_invariant_loop
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.ir.types import DType


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    """Make a method of `Value` that emits the binary operation `name`, with the operands swapped if `reflected`."""

    def method(self: Value, other: Operand) -> Value:
        return self.b.binary(name, other, self) if reflected else self.b.binary(name, self, other)

    return method


class Value:
    """A typed SSA value in the generated code: a scalar, or a vector of `lanes` elements.

    Python's operators emit instructions. A number or a scalar that is combined with a vector is broadcast.
    `known` is the value of an int64 scalar that is a constant.
    """

    __slots__ = ("b", "dtype", "known", "lanes", "raw", "region")

    def __init__(self, b: Arithmetic, raw: LlvmValue, dtype: DType, lanes: int = 1) -> None:
        self.b = b
        self.raw = raw
        self.dtype = dtype
        self.lanes = lanes
        self.region = b.nest[-1]
        self.known: int | None = None

    @property
    def is_constant(self) -> bool:
        return self.raw.is_constant

    __add__ = _operator("+")
    __radd__ = _operator("+", reflected=True)
    __sub__ = _operator("-")
    __rsub__ = _operator("-", reflected=True)
    __mul__ = _operator("*")
    __rmul__ = _operator("*", reflected=True)
    __truediv__ = _operator("/")
    __rtruediv__ = _operator("/", reflected=True)
    # These two are unsigned, for counters: neither side may be negative.
    __floordiv__ = _operator("//")
    __mod__ = _operator("%")
    __and__ = _operator("&")
    __or__ = _operator("|")
    __xor__ = _operator("^")
    __lshift__ = _operator("<<")
    __rshift__ = _operator(">>")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")

    def __neg__(self) -> Value:
        if self.dtype.is_float:
            return Value(self.b, self.b.ir.negate(self.raw), self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("A generated value has no truth while compiling. Use `when` or `where`.")


Operand = Value | float
Integer = Value | int
Mask = Value | None  # None means every lane.

_FLOAT_INSTRUCTIONS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_INTEGER_INSTRUCTIONS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "//": "udiv",
    "%": "urem",
    "quotient": "sdiv",
    "&": "and",
    "|": "or",
    "^": "xor",
    "<<": "shl",
    ">>": "ashr",
}
_FLOAT_PREDICATES = {"<": "fcmp olt", "<=": "fcmp ole", ">": "fcmp ogt", ">=": "fcmp oge", "==": "fcmp oeq"}
_SIGNED_PREDICATES = {"<": "icmp slt", "<=": "icmp sle", ">": "icmp sgt", ">=": "icmp sge", "==": "icmp eq"}
_UNSIGNED_PREDICATES = {"<": "icmp ult", "<=": "icmp ule", ">": "icmp ugt", ">=": "icmp uge", "==": "icmp eq"}
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}


class Arithmetic:
    """The part of the builder that emits arithmetic, conversions and shuffles, but no memory access or control flow.

    Floats follow IEEE 754: no fast-math flag is set. `lanes` is the ISA's vector width, in 32-bit elements.
    """

    def __init__(self, target: CpuTarget, module_writer: ModuleWriter, writer: InstructionWriter) -> None:
        self.target = target
        self.lanes = target.isa.lanes
        self.module_writer = module_writer
        self.ir = writer
        self.nest = [Region(0), Region(1)]  # The entry block, and the rest of the function.
        self._integers: dict[int, Value] = {}
        self._numbered: dict[tuple[Any, ...], Value] = {}

    def constant(self, value: float, dtype: DType = DType.I64, lanes: int = 1) -> Value:
        """Make a constant with `value` in every lane. Floats are rounded to `dtype`, and integers wrap around."""
        if dtype is DType.I64 and lanes == 1:
            return self._integer(int(value))
        return Value(self, splat(value, dtype, lanes), dtype, lanes)

    def _integer(self, value: int) -> Value:
        """Give the one `Value` that stands for an int64 constant in this function."""
        if value not in self._integers:
            constant = Value(self, splat(value, DType.I64), DType.I64)
            constant.region = self.nest[0]
            constant.known = (value + 2**63) % 2**64 - 2**63
            self._integers[value] = constant
        return self._integers[value]

    def _once(self, name: str, operands: Sequence[Value], emit: Callable[[], Value], can_trap: bool = False) -> Value:
        """Reuse the result of the pure operation `name`, or else `emit` it outside all loops that don't change it."""
        key = (name, *operands)
        result = self._numbered.get(key)
        if result is not None and result.region.is_among(self.nest):
            return result
        loop = None if can_trap else outermost_invariant_loop(self.nest, [x.region for x in operands])
        here = (self.ir, self.nest)
        if loop and loop.preheader:
            self.ir = loop.preheader
            self.nest = self.nest[: loop.depth]
        result = self._numbered[key] = emit()
        self.ir, self.nest = here
        return result

    def value(self, x: Operand, dtype: DType = DType.I64, lanes: int = 1) -> Value:
        """Turn a Python number or a `Value` into `lanes` lanes of `dtype`. A scalar is broadcast, but not converted."""
        if not isinstance(x, Value):
            return self.constant(x, dtype, lanes)
        if x.dtype is not dtype or x.lanes not in (1, lanes):
            raise TypeError(f"expected {lanes} lanes of {dtype}, not {x.lanes} of {x.dtype}")
        if x.lanes == lanes:
            return x
        in_first_lane = self.ir.insert_element(undefined(llvm_type(dtype, lanes)), x.raw, self.constant(0).raw)
        return self.shuffle(Value(self, in_first_lane, dtype, lanes), None, [0] * lanes)

    def broadcast(self, x: Value) -> Value:
        """Copy a scalar to every lane of a vector. A vector is returned as it is."""
        return self.value(x, x.dtype, self.lanes)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """Give all the operands the type of the first `Value` among them, and the widest one's lanes, or `lanes`."""
        values = [x for x in operands if isinstance(x, Value)]
        dtype = values[0].dtype if values else DType.I64
        widest = max([lanes, *(x.lanes for x in values)])
        return [self.value(x, dtype, widest) for x in operands]

    def _unify_pair(self, left: Operand, right: Operand) -> Sequence[Value]:
        """Do `unify` for two operands, with a short cut for the commonest cases."""
        if isinstance(left, Value):
            if not isinstance(right, Value):
                return left, self.constant(right, left.dtype, left.lanes)
            if left.dtype is right.dtype and left.lanes == right.lanes:
                return left, right
        return self.unify(left, right)

    def lane_indices(self, dtype: DType = DType.I64) -> Value:
        """Make the constant vector 0, 1, 2, and so on."""
        return self.integers(range(self.lanes), dtype)

    def integers(self, values: Sequence[int], dtype: DType = DType.I64) -> Value:
        """Make a constant vector of non-negative integers."""
        return Value(self, constant_vector(tuple(values), dtype), dtype, len(values))

    def first_lanes(self, count: Integer) -> Value:
        """Make a mask in which only the first `count` lanes are on. `count` may exceed the vector width."""
        return self.lane_indices(DType.I32) < self.convert(self.minimum(count, self.lanes), DType.I32)

    def binary(self, name: str, left: Operand, right: Operand) -> Value:
        """Emit the operation or comparison that Python spells `name`. "quotient" is signed integer division."""
        x, y = self._unify_pair(left, right)
        if x.dtype is DType.I64 and x.lanes == 1:
            return self._index_arithmetic(name, x, y)
        return self._binary(name, x, y)

    def _index_arithmetic(self, name: str, x: Value, y: Value) -> Value:
        """Emit an operation on int64 scalars, unless its result is a constant, an operand or an earlier result."""
        if name in _FOLDED and x.known is not None and y.known is not None:
            return self._integer(_FOLDED[name](x.known, y.known))
        if name in ("+", "*") and x.known is not None:
            x, y = y, x
        if y.known is not None and y.known == _RIGHT_IDENTITIES.get(name):
            return x
        if (name, y.known) in (("*", 0), ("%", 1)):
            return self._integer(0)
        if name in ("//", "%"):
            y = self.maximum(y, 1)  # Moved out of a loop, it may run where an empty tensor makes the divisor zero.
        can_trap = name == "quotient" and (y.known is None or y.known <= 0)
        return self._once(name, (x, y), lambda: self._binary(name, x, y), can_trap)

    def _binary(self, name: str, x: Value, y: Value) -> Value:
        dtype = x.dtype
        if name in _FLOAT_PREDICATES:
            if dtype.is_float:
                predicates = _FLOAT_PREDICATES
            elif dtype.is_signed:
                predicates = _SIGNED_PREDICATES
            else:
                predicates = _UNSIGNED_PREDICATES
            return Value(self, self.ir.compare(predicates[name], x.raw, y.raw, x.lanes), DType.BOOL, x.lanes)
        instructions = _FLOAT_INSTRUCTIONS if dtype.is_float else _INTEGER_INSTRUCTIONS
        return Value(self, self.ir.binary(instructions[name], x.raw, y.raw), dtype, x.lanes)

    def equal(self, x: Operand, y: Operand) -> Value:
        return self.binary("==", x, y)

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        x, y = self.unify(then, otherwise, lanes=condition.lanes)

        def emit() -> Value:
            return Value(self, self.ir.select(condition.raw, x.raw, y.raw), x.dtype, x.lanes)

        is_index = x.dtype is DType.I64 and x.lanes == 1
        return self._once("where", (condition, x, y), emit) if is_index else emit()

    def maximum(self, x: Operand, y: Operand) -> Value:
        """Emit the larger of `x` and `y`, or `y` if either is NaN. With that rule it is one instruction on x86."""
        return self._extreme(">", x, y)

    def minimum(self, x: Operand, y: Operand) -> Value:
        """Emit the smaller of `x` and `y`, or `y` if either is NaN."""
        return self._extreme("<", x, y)

    def _extreme(self, comparison: str, left: Operand, right: Operand) -> Value:
        x, y = self._unify_pair(left, right)
        if x.known is not None and y.known is not None:
            return x if (x.known > y.known) == (comparison == ">") else y
        return self.where(self.binary(comparison, x, y), x, y)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        """Emit `x * y + z`, as a fused multiply-add on machines that have one."""
        return self.intrinsic("fmuladd", x, y, z)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call the intrinsic `llvm.<name>`, whose operands and result all have one type."""
        values = self.unify(*operands)
        dtype = values[0].dtype
        lanes = values[0].lanes
        raw = self.call_raw(f"llvm.{name}.{mangled(dtype, lanes)}", llvm_type(dtype, lanes), [x.raw for x in values])
        return Value(self, raw, dtype, lanes)

    def library_call(self, name: str, *operands: Value) -> Value:
        """Call the C math library's function `name` once for each lane, in its `f` form for float32."""
        values = self.unify(*operands)
        dtype = values[0].dtype
        lanes = values[0].lanes
        symbol = f"{name}f" if dtype is DType.F32 else name
        result = self.constant(0, dtype, lanes).raw
        for lane in range(lanes):
            element = self.call_raw(symbol, llvm_type(dtype), [self.lane(x, lane).raw for x in values])
            result = self.ir.insert_element(result, element, self.constant(lane).raw) if lanes > 1 else element
        return Value(self, result, dtype, lanes)

    def call_raw(self, symbol: str, returns: LlvmType, arguments: Sequence[LlvmValue]) -> LlvmValue:
        """Call the function `symbol` on LLVM's own values, declaring it on first use."""
        if symbol not in self.module_writer.globals:
            self.module_writer.declare_function(symbol, returns, [x.type for x in arguments])
        return self.ir.call(global_address(symbol), returns, arguments)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return Value(self, self.ir.bitcast(x.raw, llvm_type(dtype, x.lanes)), dtype, x.lanes)

    def convert(self, x: Value, dtype: DType) -> Value:
        """Convert `x` to `dtype` as a cast in C does."""
        source = x.dtype
        to = llvm_type(dtype, x.lanes)
        if source is dtype:
            return x
        if dtype is DType.BOOL:
            return ~self.equal(x, 0)
        if source.is_float and dtype.is_float:
            opcode = "fpext" if dtype.size > source.size else "fptrunc"
        elif source.is_float:
            return self._float_to_integer(x, dtype)
        elif dtype.is_float:
            opcode = "sitofp" if source.is_signed else "uitofp"
        elif dtype.size < source.size:
            opcode = "trunc"
        elif dtype.size == source.size and source is not DType.BOOL:
            return Value(self, x.raw, dtype, x.lanes)
        else:
            opcode = "sext" if source.is_signed else "zext"
        return Value(self, self.ir.cast(opcode, x.raw, to), dtype, x.lanes)

    def _float_to_integer(self, x: Value, dtype: DType) -> Value:
        """Truncate a float to `dtype`, by way of a 32-bit or 64-bit integer.

        A float that is out of that integer's range, or NaN, gives its lowest value, as in PyTorch on x86.
        """
        if dtype is DType.U64:  # Its upper half has the bits of the negative int64.
            x = self.where(x >= 2.0**63, x - 2.0**64, x)
        wide = DType.I32 if dtype.is_signed and dtype.size <= 4 else DType.I64
        truncated = Value(self, self.ir.cast("fptosi", x.raw, llvm_type(wide, x.lanes)), wide, x.lanes)
        lowest = wide.limits[0]
        in_range = self.intrinsic("fabs", x) < -lowest
        return self.convert(self.where(in_range, truncated, lowest), dtype)

    def lane(self, x: Value, index: Integer) -> Value:
        """Extract one lane of a vector. A scalar is returned as it is."""
        if x.lanes == 1:
            return x
        return Value(self, self.ir.extract_element(x.raw, self.value(index).raw, llvm_type(x.dtype)), x.dtype)

    def shuffle(self, x: Value, y: Value | None, indices: Sequence[int]) -> Value:
        """Make a vector of the lanes at `indices` in the concatenation of `x` and `y`."""
        order = constant_vector(tuple(indices), DType.I32)
        second = x if y is None else y
        raw = self.ir.shuffle(x.raw, second.raw, order, llvm_type(x.dtype, len(indices)))
        return Value(self, raw, x.dtype, len(indices))

    def reduce_lanes(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a vector horizontally to a scalar, by combining its two halves until one lane is left."""
        while x.lanes > 2:
            half = x.lanes // 2
            x = combine(self.shuffle(x, None, range(half)), self.shuffle(x, None, range(half, x.lanes)))
        return combine(self.lane(x, 0), self.lane(x, 1)) if x.lanes == 2 else x

    def count(self, mask: Value) -> Value:
        """Emit the number of lanes of `mask` that are on."""
        bits = self.ir.bitcast(mask.raw, integer_type(mask.lanes))
        return self.intrinsic("ctpop", Value(self, self.ir.cast("zext", bits, llvm_type(DType.I64)), DType.I64))

    def any(self, mask: Value) -> Value:
        """Emit a scalar that is true if any lane of `mask` is on."""
        if mask.lanes == 1:
            return mask
        symbol = f"llvm.vector.reduce.or.{mangled(DType.BOOL, mask.lanes)}"
        return Value(self, self.call_raw(symbol, llvm_type(DType.BOOL), [mask.raw]), DType.BOOL)

    def opaque(self, mask: Value) -> Value:
        """Pass a mask through empty inline assembly, so that LLVM can't optimize on what it knows of the lanes."""
        bits = integer_type(mask.lanes)
        word = llvm_type(DType.I64)
        as_word = self.ir.cast("zext", self.ir.bitcast(mask.raw, bits), word)
        copy = self.ir.empty_assembly("=r,0", word, [as_word], has_side_effects=False)
        return Value(self, self.ir.bitcast(self.ir.cast("trunc", copy, bits), mask.raw.type), DType.BOOL, mask.lanes)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a matrix whose rows are vectors, in registers. Its columns fill as many vectors, one after another.

        Each of the log2(rows) rounds interleaves the rows of the upper half with those of the lower half.
        """
        lanes = rows[0].lanes
        half = len(rows) // 2
        zip_low = [index for n in range(lanes // 2) for index in (n, n + lanes)]
        zip_high = [index + lanes // 2 for index in zip_low]
        for _ in range(half.bit_length()):
            rows = [self.shuffle(rows[n], rows[n + half], order) for n in range(half) for order in (zip_low, zip_high)]
        return list(rows)
