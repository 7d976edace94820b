"""Builds the source of a Triton function's body, one statement for each operation on typed values.

A value is a scalar or a block (Triton's tensor). All blocks in one function have the same rank, so they broadcast.
In memory, booleans are bytes. bfloat16 is carried as its bits, in an int16.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorglass.ir.sizes import Axis, Size, Symbol, binary_atoms_in, interpret, interval
from tensorglass.ir.sizes import Variable as SizeVariable
from tensorglass.ir.types import DType

BOOL = DType.BOOL
I32 = DType.I32
I64 = DType.I64
F32 = DType.F32
# Below this an index has room to spare in 32 bits, which a GPU adds twice as fast.
INT32_INDEX_LIMIT = 1 << 30

_COMPARISONS = ("<", "<=", ">", ">=", "==")
# An operator and the integer operand with which it changes nothing.
_IDENTITIES = (("+", 0), ("*", 1))


def storage_type(dtype: DType) -> DType:
    """Return the type as which kernels address a buffer of `dtype`: uint8 for a bool or less, int16 for bfloat16."""
    if dtype.is_sub_byte:
        return DType.U8
    return {BOOL: DType.U8, DType.BF16: DType.I16}.get(dtype, dtype)


def _triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{storage_type(dtype)}"


def _operator(symbol: str, reflected: bool = False) -> Callable[[TritonValue, Any], TritonValue]:
    """Make the method of `TritonValue` that emits the binary operator `symbol`."""

    def method(self: TritonValue, other: Any) -> TritonValue:
        return self.w.binary(symbol, other, self) if reflected else self.w.binary(symbol, self, other)

    return method


class TritonValue:
    """A typed variable in the generated function. Applying a Python operator to it emits a statement."""

    def __init__(self, w: TritonWriter, name: str, dtype: DType) -> None:
        self.w = w
        self.name = name
        self.dtype = dtype

    __add__ = _operator("+")
    __radd__ = _operator("+", reflected=True)
    __sub__ = _operator("-")
    __rsub__ = _operator("-", reflected=True)
    __mul__ = _operator("*")
    __rmul__ = _operator("*", reflected=True)
    __truediv__ = _operator("/")
    __rtruediv__ = _operator("/", reflected=True)
    # These two round towards zero, as in C.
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

    def __neg__(self) -> TritonValue:
        return self * -1 if self.dtype.is_float else 0 - self  # Triton's own minus loses the sign of zero.

    def __invert__(self) -> TritonValue:
        return self ^ (True if self.dtype is BOOL else -1)

    def __str__(self) -> str:
        return self.name


# An integer that is computed by the kernel, or is known at compile time.
Integer = TritonValue | int


class MaskedRange(NamedTuple):
    """A block of positions along one axis, and the mask of those that are in bounds. The mask is None if all are."""

    positions: TritonValue
    mask: TritonValue | None = None


class TritonWriter:
    """Collects the statements of one Triton function, with the symbolic sizes and the helpers that they use."""

    def __init__(self, dtypes: Sequence[DType], rank: int = 2) -> None:
        self.dtypes = dtypes  # Of the kernel's buffers.
        self.rank = rank  # Of every block.
        # Where statements go now. Inside a loop that is the loop's body, which joins the outer list when it ends.
        self.lines: list[str] = []
        self.symbols: dict[Symbol, TritonValue] = {}  # These become the function's last parameters.
        self.helpers: set[str] = set()
        self._variable_count = 0
        self.program_id = self.let("tl.program_id(0)", I32)
        self._zero_block = self.block(0, I32)

    def let(self, expression: str, dtype: DType) -> TritonValue:
        """Emit an assignment of `expression` to a new variable, and return that variable."""
        self._variable_count += 1
        name = f"v{self._variable_count}"
        self.lines.append(f"{name} = {expression}")
        return TritonValue(self, name, dtype)

    def assign(self, variable: TritonValue, value: TritonValue) -> None:
        """Overwrite an existing variable, which is how a loop updates its accumulators."""
        self.lines.append(f"{variable} = {value}")

    def use_helper(self, name: str) -> str:
        """Record that the kernel needs the function `name` from `helpers.py`, and return the name."""
        self.helpers.add(name)
        return name

    def shape(self, sizes: Mapping[int, int]) -> list[int]:
        """Return the block shape that has `sizes` along the given dimensions, and 1 along the others."""
        return [sizes.get(dimension, 1) for dimension in range(self.rank)]

    def constant(self, number: float, dtype: DType, shape: Sequence[int] = ()) -> TritonValue:
        """Emit `number` in the type `dtype`, as a scalar or as a block of the given shape."""
        literal: float
        if dtype.is_float:
            with np.errstate(over="ignore"):
                rounded = np.array(number, dtype.numpy)
            is_negative_zero = rounded == 0 and np.signbit(rounded)
            if not math.isfinite(rounded) or is_negative_zero:  # These have no literal.
                bits = int(rounded.view(f"i{dtype.size}"))
                return self.reinterpret(self.constant(bits, I32 if dtype is F32 else I64, shape), dtype)
            literal = float(rounded)
        elif dtype.is_integer and not dtype.is_signed:
            literal = int(number) % 256**dtype.size
        else:
            literal = int(number)
        return self.let(f"tl.full({tuple(shape)}, {literal!r}, {_triton_type(dtype)})", dtype)

    def block(self, number: float, dtype: DType, sizes: Mapping[int, int] | None = None) -> TritonValue:
        """Emit a block that is filled with `number`. `sizes` gives the dimensions that are longer than 1."""
        return self.constant(number, dtype, self.shape(sizes or {}))

    def as_block(self, x: Integer) -> TritonValue:
        """Turn an integer that may be a scalar into a block.

        Do this before comparing it: Triton's interpreter loses the type of a scalar comparison that it broadcasts.
        """
        if isinstance(x, int) and abs(x) >= INT32_INDEX_LIMIT:
            x = self.constant(x, I64)
        return self._zero_block + x

    def arange(self, count: int, dimension: int) -> TritonValue:
        """Emit the block of the integers from 0 to `count - 1`, laid along `dimension`."""
        subscript = ", ".join(":" if n == dimension else "None" for n in range(self.rank))
        return self.let(f"tl.arange(0, {count})[{subscript}]", I32)

    def promote(self, *operands: Any) -> list[TritonValue]:
        """Convert values and Python numbers to one type: the widest among the values, or int32 if there are none."""
        dtypes = [x.dtype for x in operands if isinstance(x, TritonValue)]
        widest = max(dtypes, key=lambda dtype: dtype.size, default=I32)
        return [self._as_value(x, widest) for x in operands]

    def binary(self, symbol: str, left: Any, right: Any) -> TritonValue:
        """Emit `left symbol right`, where one side may be a Python number. Integer `x + 0` and `x * 1` emit nothing."""
        either_order = ((left, right), (right, left))
        for x, other in either_order:
            if type(other) is int and not x.dtype.is_float and (symbol, other) in _IDENTITIES:
                return TritonValue(self, x.name, x.dtype)
        is_comparison = symbol in _COMPARISONS
        for x, other in either_order:
            # Triton gives a small literal the other side's type, and the source is easier to read for it.
            if type(other) is int and abs(other) < INT32_INDEX_LIMIT and x.dtype in (I32, I64):
                return self.let(f"{left} {symbol} {right}", BOOL if is_comparison else x.dtype)
        x, y = self.promote(left, right)
        if is_comparison:
            x = self.bool_as_byte(x)
            y = self.bool_as_byte(y)
            return self.let(f"{x} {symbol} {y}", BOOL)
        if symbol == "/" and x.dtype is F32:  # Triton's `/` is an approximation.
            return self.let(f"tl.div_rn({x}, {y})", F32)
        if symbol == "*" and x.dtype is BOOL:
            symbol = "&"
        return self.let(f"{x} {symbol} {y}", x.dtype)

    def equal(self, x: Any, y: Any) -> TritonValue:
        return self.binary("==", x, y)

    def where(self, condition: TritonValue, then: Any, otherwise: Any) -> TritonValue:
        x, y = self.promote(then, otherwise)
        return self.let(f"tl.where({condition}, {x}, {y})", x.dtype)

    def maximum(self, x: Any, y: Any) -> TritonValue:
        return self.where(self.binary(">", *self.promote(x, y)), x, y)

    def minimum(self, x: Any, y: Any) -> TritonValue:
        return self.where(self.binary("<", *self.promote(x, y)), x, y)

    def cast(self, x: TritonValue, dtype: DType) -> TritonValue:
        """Emit Triton's own conversion, which sees bfloat16 as int16. `TritonMath.convert` follows PyTorch's rules."""
        return x if x.dtype is dtype else self.let(f"{x}.to({_triton_type(dtype)})", dtype)

    def reinterpret(self, x: TritonValue, dtype: DType) -> TritonValue:
        return self.let(f"{x}.to({_triton_type(dtype)}, bitcast=True)", dtype)

    def bool_as_byte(self, x: TritonValue) -> TritonValue:
        """Convert a boolean value to uint8, and return any other value unchanged."""
        return self.cast(x, DType.U8) if x.dtype is BOOL else x

    def _as_value(self, x: TritonValue | float, dtype: DType) -> TritonValue:
        return self.cast(x, dtype) if isinstance(x, TritonValue) else self.constant(x, dtype)

    def all_of(self, *masks: TritonValue | None) -> TritonValue | None:
        """Emit the logical AND of `masks`. None stands for a mask that is all true, in the result too."""
        distinct = dict.fromkeys(mask for mask in masks if mask is not None)
        combined = None
        for mask in distinct:
            combined = mask if combined is None else combined & mask
        return combined

    def size(self, size: Size, positions: Mapping[Axis, Integer] | None = None) -> Integer:
        """Emit the arithmetic that evaluates a symbolic size or offset, given the position along each of its axes."""
        dtype = _index_type(size)
        may_be_negative = any(atom.function == "div" and interval(atom.left)[0] < 0 for atom in binary_atoms_in(size))

        def value_of(variable: SizeVariable) -> Integer:
            if isinstance(variable, Symbol):
                return self.cast(self._parameter_for(variable), dtype)
            assert isinstance(variable, Axis) and positions
            return self._as_value(positions[variable], dtype)

        def floor_divide(x: Integer, y: Integer) -> TritonValue:
            dividend = self._as_value(x, dtype)
            divisor = y if isinstance(y, int) and y > 0 else self.maximum(y, 1)
            if may_be_negative:  # Triton's division rounds towards zero.
                dividend = self.where(dividend < 0, dividend - divisor + 1, dividend)
            return dividend // divisor

        result: Integer = interpret(size, value_of, {"div": floor_divide, "max": self.maximum, "min": self.minimum})
        return result

    def _parameter_for(self, symbol: Symbol) -> TritonValue:
        if symbol not in self.symbols:
            self.symbols[symbol] = TritonValue(self, f"s{len(self.symbols)}", I64)
        return self.symbols[symbol]

    def grid_index(self, *grid: Size) -> list[TritonValue]:
        """Split the flat program id into an index into a grid of the given shape, whose last axis varies fastest."""
        rest = self.program_id
        index = []
        for extent in reversed(grid[1:]):
            index.append(rest % self.size(extent))
            rest = rest // self.size(extent)
        return [rest, *reversed(index)]

    def masked_range(self, start: Integer, count: int, dimension: int, extent: Size, *, unit: int = 1) -> MaskedRange:
        """Emit `count` positions from `start * unit` on, along `dimension`, and the mask of those below `extent`."""
        dtype = I32 if interval(extent)[1] < INT32_INDEX_LIMIT else I64
        positions = self.cast(self.arange(count, dimension), dtype)
        if isinstance(start, TritonValue):
            start = self.cast(start, dtype)
        positions += start * unit
        if extent % count == 0:
            return MaskedRange(positions)
        return MaskedRange(positions, positions < self.size(extent))

    @contextlib.contextmanager
    def loop(self, stop: Integer, step: int = 1) -> Iterator[Integer]:
        """Emit a loop over `range(0, stop, step)` around the statements of the `with` body, and yield its counter.

        If it is known to run once, the body is emitted with no loop, and the counter is 0. The body still gets a list
        of lines of its own, so that statements can be hoisted above it.
        """
        counter: Integer
        if isinstance(stop, int) and 0 < stop <= step:
            counter = 0
        else:
            fits_int32 = isinstance(stop, int) and stop < INT32_INDEX_LIMIT
            counter = self.constant(0, I32 if fits_int32 else I64)
        body: list[str] = []
        with self.writing_to(body):
            yield counter
        if isinstance(counter, TritonValue):
            self.lines.append(f"while {counter} < {stop}:")
            self.lines.extend(f"    {line}" for line in body)
            self.lines.append(f"    {counter} += {step}")
        else:
            self.lines.extend(body)

    @contextlib.contextmanager
    def writing_to(self, lines: list[str]) -> Iterator[None]:
        """Send new statements to `lines`. If that is an outer loop's body, they land before the loops still open."""
        previous = self.lines
        self.lines = lines
        yield
        self.lines = previous

    def _address(self, buffer: int, offset: Integer) -> str:
        return f"b{buffer} + {self.as_block(offset)}"

    def load(self, buffer: int, offset: Integer, *masks: TritonValue | None) -> TritonValue:
        """Load from buffer number `buffer` at an element offset. Lanes that any mask turns off read as zero."""
        mask = self.all_of(*masks)
        address = self._address(buffer, offset)
        expression = f"tl.load({address})" if mask is None else f"tl.load({address}, {mask}, 0)"
        dtype = self.dtypes[buffer]
        if dtype is BOOL:
            expression += " != 0"
        return self.let(expression, dtype)

    def store(
        self,
        offset: Integer,
        value: TritonValue,
        shape: Sequence[int],
        *masks: TritonValue | None,
        atomic_add: bool = False,
    ) -> None:
        """Store `value`, as a block of `shape`, to the kernel's output (buffer 0) in the lanes where all masks hold."""
        mask = self.all_of(*masks)
        value = self.bool_as_byte(value)
        if atomic_add:  # Triton 3.6's interpreter reads past a value that it has only broadcast.
            value += self.constant(-0.0, value.dtype, shape)
        target = f"tl.broadcast_to({self._address(0, offset)}, {tuple(shape)})"
        if atomic_add:
            self.lines.append(f'tl.atomic_add({target}, {value}, {mask}, "relaxed")')
        else:
            self.lines.append(f"tl.store({target}, {value}, {mask})")

    def fail_if(self, failed: TritonValue, check: int, value: TritonValue, limit: Integer) -> None:
        """Report a failed run-time check by writing `check + 1`, `value` and `limit` to the step's fault record.

        Only the lanes where `failed` holds write. If there are several, any one of them wins.
        """
        # A block of zeros, in the shape to which the mask and the value broadcast.
        zeros = self.cast(failed, I64) * 0 + self._zero_block + self.cast(value, I64) * 0
        record = (check + 1, self.cast(value, I64), limit)
        for word, content in enumerate(record):
            self.lines.append(f"tl.store(fault + {zeros + word}, {zeros + content}, {failed})")

    def barrier(self) -> None:
        """Synchronize this program's threads, so that each sees what the others have stored."""
        self.lines.append("tl.debug_barrier()")


def _index_type(size: Size) -> DType:
    """Choose int32 if `size` and the operands of its divisions, minima and maxima all fit it safely, or else int64."""
    parts = [size]
    for atom in binary_atoms_in(size):
        parts += [atom.left, atom.right]
    fits_int32 = all(abs(bound) < INT32_INDEX_LIMIT for part in parts for bound in interval(part))
    return I32 if fits_int32 else I64


def block_size(extent: Size, most: int, least: int = 1) -> int:
    """Choose a block's length along an axis: the least power of two that covers `extent`, from `least` to `most`."""
    upper_bound = interval(extent)[1]
    if upper_bound >= most:
        return most
    length = max(int(upper_bound), 1)
    return max(least, 1 << (length - 1).bit_length())
