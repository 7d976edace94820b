"""Writes the body of a Triton function, from typed values.

A value is a scalar, or a block of the function's one rank. Booleans are stored as bytes, and bfloat16 as its bits.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.ir.sizes import Axis, Size, Symbol, binary_atoms_in, interpret, interval
from tensorglass.ir.sizes import Variable as SizeVariable
from tensorglass.ir.types import DType

BOOL, I32, I64, F32 = DType.BOOL, DType.I32, DType.I64, DType.F32
# Below this an index has room to spare in 32 bits, which a GPU adds twice as fast.
NARROW_LIMIT = 1 << 30


def stored_as(dtype: DType) -> DType:
    return {BOOL: DType.U8, DType.BF16: DType.I16}.get(dtype, dtype)


def spelled(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{stored_as(dtype)}"


def _operator(symbol: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return self.w.binary(symbol, other, self) if reflected else self.w.binary(symbol, self, other)

    return method


class Value:
    def __init__(self, w: Writer, name: str, dtype: DType) -> None:
        self.w, self.name, self.dtype = w, name, dtype

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")  # Towards zero, as in C.
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")

    def __neg__(self) -> Value:
        return self * -1 if self.dtype.is_float else 0 - self  # Triton's own minus loses the sign of zero.

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is BOOL else -1)

    def __str__(self) -> str:
        return self.name


Integer = Value | int


class Writer:
    """`lines` is the block that is being written. A loop's block joins it only when the loop ends."""

    def __init__(self, dtypes: Sequence[DType], rank: int = 2) -> None:
        self.dtypes, self.rank, self._count = dtypes, rank, 0
        self.lines: list[str] = []
        self.symbols: dict[Symbol, Value] = {}
        self.task = self.let("tl.program_id(0)", I32)
        self._origin = self.block(0, I32)

    def let(self, text: str, dtype: DType) -> Value:
        self._count += 1
        self.lines.append(f"v{self._count} = {text}")
        return Value(self, f"v{self._count}", dtype)

    def assign(self, variable: Value, value: Value) -> None:
        self.lines.append(f"{variable} = {value}")

    def shape(self, sizes: Mapping[int, int]) -> list[int]:
        return [sizes.get(dimension, 1) for dimension in range(self.rank)]

    def constant(self, number: float, dtype: DType, shape: Sequence[int] = ()) -> Value:
        if dtype.is_float:
            with np.errstate(over="ignore"):
                exact = np.array(number, dtype.numpy)
            if not math.isfinite(exact) or (exact == 0 and np.signbit(exact)):  # These have no literal.
                bits = self.constant(int(exact.view(f"i{dtype.size}")), I32 if dtype is F32 else I64, shape)
                return self.reinterpret(bits, dtype)
        literal = float(exact) if dtype.is_float else int(number) % 256 if dtype is DType.U8 else int(number)
        return self.let(f"tl.full({tuple(shape)}, {literal!r}, {spelled(dtype)})", dtype)

    def block(self, number: float, dtype: DType, sizes: Mapping[int, int] | None = None) -> Value:
        return self.constant(number, dtype, self.shape(sizes or {}))

    def as_block(self, x: Integer) -> Value:
        """For what is to be compared: Triton's interpreter loses the type of a scalar comparison that it spreads."""
        return self._origin + (self.constant(x, I64) if isinstance(x, int) and abs(x) >= NARROW_LIMIT else x)

    def lanes(self, count: int, dimension: int) -> Value:
        axes = ", ".join(":" if n == dimension else "None" for n in range(self.rank))
        return self.let(f"tl.arange(0, {count})[{axes}]", I32)

    def unify(self, *operands: Any) -> list[Value]:
        """Numbers take the values' type, and a narrow index is widened to meet a wide one."""
        dtype = max((x.dtype for x in operands if isinstance(x, Value)), key=lambda x: x.size, default=I32)
        return [self.cast(x, dtype) if isinstance(x, Value) else self.constant(x, dtype) for x in operands]

    def binary(self, symbol: str, left: Any, right: Any) -> Value:
        for x, other in (left, right), (right, left):
            if type(other) is int and not x.dtype.is_float and (symbol, other) in (("+", 0), ("*", 1)):
                return Value(self, x.name, x.dtype)
        is_comparison = symbol in ("<", "<=", ">", ">=", "==")
        for x, other in (left, right), (right, left):
            # Triton gives a small literal the other side's type, and the source is easier to read for it.
            if type(other) is int and abs(other) < NARROW_LIMIT and x.dtype in (I32, I64):
                return self.let(f"{left} {symbol} {right}", BOOL if is_comparison else x.dtype)
        x, y = self.unify(left, right)
        if is_comparison:
            x, y = (self.cast(z, DType.U8) if z.dtype is BOOL else z for z in (x, y))
            return self.let(f"{x} {symbol} {y}", BOOL)
        if symbol == "/" and x.dtype is F32:  # The plain one is an approximation.
            return self.let(f"tl.div_rn({x}, {y})", F32)
        return self.let(f"{x} {'&' if (symbol, x.dtype) == ('*', BOOL) else symbol} {y}", x.dtype)

    def equal(self, x: Any, y: Any) -> Value:
        return self.binary("==", x, y)

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        x, y = self.unify(then, otherwise)
        return self.let(f"tl.where({condition}, {x}, {y})", x.dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.let(f"{x}.to({spelled(dtype)})", dtype)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return self.let(f"{x}.to({spelled(dtype)}, bitcast=True)", dtype)

    def all_of(self, *masks: Value | None) -> Value | None:
        total = None
        for mask in dict.fromkeys(mask for mask in masks if mask is not None):
            total = mask if total is None else total & mask
        return total

    def size(self, size: Size, positions: Mapping[Axis, Integer] | None = None) -> Integer:
        parts = (size, *(side for call in binary_atoms_in(size) for side in (call.left, call.right)))
        dtype = I32 if all(abs(end) < NARROW_LIMIT for part in parts for end in interval(part)) else I64
        may_be_negative = any(call.function == "div" and interval(call.left)[0] < 0 for call in binary_atoms_in(size))

        def value_of(variable: SizeVariable) -> Integer:
            if isinstance(variable, Symbol):
                return self.cast(self.symbols.setdefault(variable, Value(self, f"s{len(self.symbols)}", I64)), dtype)
            assert isinstance(variable, Axis) and positions
            return self.index(positions[variable], dtype)

        def divide(x: Integer, y: Integer) -> Value:
            x, y = self.index(x, dtype), y if isinstance(y, int) and y > 0 else self.maximum(y, 1)
            return (self.where(x < 0, x - y + 1, x) if may_be_negative else x) // y

        result: Integer = interpret(size, value_of, {"div": divide, "max": self.maximum, "min": self.minimum})
        return result

    def index(self, x: Integer, dtype: DType) -> Value:
        return self.cast(x, dtype) if isinstance(x, Value) else self.constant(x, dtype)

    def maximum(self, x: Any, y: Any) -> Value:
        return self.where(self.binary(">", *self.unify(x, y)), x, y)

    def minimum(self, x: Any, y: Any) -> Value:
        return self.where(self.binary("<", *self.unify(x, y)), x, y)

    def split_task(self, *counts: Size) -> list[Value]:
        """The program's number as an index over `counts`, the last varying fastest."""
        rest, index = self.task, []
        for count in reversed(counts[1:]):
            index.append(rest % self.size(count))
            rest = rest // self.size(count)
        return [rest, *reversed(index)]

    def span(
        self, first: Integer, count: int, dimension: int, extent: Size, unit: int = 1
    ) -> tuple[Value, Value | None]:
        """`count` positions from `first * unit` on, and which of them lie within `extent`, unless all do."""
        dtype = I32 if interval(extent)[1] < NARROW_LIMIT else I64
        positions = self.cast(self.lanes(count, dimension), dtype)
        positions += self.cast(first, dtype) * unit if isinstance(first, Value) else first * unit
        return positions, None if extent % count == 0 else positions < self.size(extent)

    @contextlib.contextmanager
    def loop(self, stop: Integer, step: int = 1) -> Iterator[Integer]:
        """One that runs once is no loop, but still a block of its own."""
        outer, is_single = self.lines, isinstance(stop, int) and 0 < stop <= step
        counter = 0 if is_single else self.constant(0, I32 if isinstance(stop, int) and stop < NARROW_LIMIT else I64)
        self.lines = inner = list[str]()
        yield counter
        if isinstance(counter, Value):
            inner = [f"while {counter} < {stop}:", *(f"    {line}" for line in inner), f"    {counter} += {step}"]
        self.lines = outer
        outer += inner

    @contextlib.contextmanager
    def writing_to(self, lines: list[str]) -> Iterator[None]:
        """An outer block's, so that what is written lands before the loops that are still open."""
        here, self.lines = self.lines, lines
        yield
        self.lines = here

    def address(self, buffer: int, offset: Integer) -> str:
        return f"b{buffer} + {self.as_block(offset)}"

    def load(self, buffer: int, offset: Integer, *masks: Value | None) -> Value:
        """What is masked off is zero."""
        mask, dtype = self.all_of(*masks), self.dtypes[buffer]
        text = f"tl.load({self.address(buffer, offset)}{f', {mask}, 0' if mask is not None else ''})"
        return self.let(text + " != 0" * (dtype is BOOL), dtype)

    def store(
        self, offset: Integer, value: Value, shape: Sequence[int], *masks: Value | None, add: bool = False
    ) -> None:
        """To buffer 0."""
        mask, value = self.all_of(*masks), self.cast(value, DType.U8) if value.dtype is BOOL else value
        if add:  # Triton 3.6's interpreter reads past a value that it has only broadcast.
            value += self.constant(-0.0, value.dtype, shape)
        target = f"tl.broadcast_to({self.address(0, offset)}, {tuple(shape)})"
        self.lines.append(
            f'tl.atomic_add({target}, {value}, {mask}, "relaxed")' if add else f"tl.store({target}, {value}, {mask})"
        )

    def fail_if(self, bad: Value, check: int, value: Value, limit: Integer) -> None:
        """The step's record gets one of the lanes that are bad."""
        zeros = self.cast(bad, I64) * 0 + self._origin + self.cast(value, I64) * 0
        for word, content in enumerate((check + 1, self.cast(value, I64), limit)):
            self.lines.append(f"tl.store(fault + {zeros + word}, {zeros + content}, {bad})")

    def barrier(self) -> None:
        """What this program's threads have stored is then seen by all of them."""
        self.lines.append("tl.debug_barrier()")


def block_size(extent: Size, most: int, least: int = 1) -> int:
    """A power of two that covers `extent`, within the limits."""
    bound = interval(extent)[1]
    return most if bound >= most else max(least, 1 << (max(int(bound), 1) - 1).bit_length())
