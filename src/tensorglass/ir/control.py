"""The operators for late sizes and for loops.

A late size is one that a kernel computes from the data. `ReadSize` defines its symbol, and every node whose type or
operator mentions that symbol depends on it, without having it as an operand.

The graph stays flat, and a loop's region is the nodes that depend on its `LoopHead`. So whatever is the same in every
iteration is computed before the loop. `x = first; while x < 9: x = f(x)` is:

    x = LoopVariable(first)
    more = LoopVariable(first < 9)
    head = LoopHead(more)
    y = f(Carried(x, head))
    end = Repeat(head, Next(x, head, y), Next(more, head, y < 9))
    result = Final(x, end)
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass

from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import Expr, LateSymbol, Size
from tensorglass.ir.types import OPAQUE, DType, TensorType

FLAG = TensorType((), DType.BOOL)


@dataclass(frozen=True)
class Control(Operator):
    """The base class of this module's operators. None is folded or fused, and each reads its operands from memory."""


@dataclass(frozen=True)
class Marker(Control):
    """The base class of those that have no value. Each becomes a step of the launcher's own, which no kernel passes."""

    def infer(self, *operands: TensorType) -> TensorType:
        return OPAQUE


@dataclass(frozen=True)
class Effect(Marker):
    """The base class of markers that run although nothing uses them.

    No user can show which branch one belongs to, so its last operands are the conditions of the enclosing branches,
    and `path` has the value that each must have.
    """

    path: tuple[bool, ...]


@dataclass(frozen=True)
class ReadSize(Marker):
    """Sets `symbol` to the value of its operand, which is one int64."""

    symbol: LateSymbol

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(operands == (TensorType((), DType.I64),), "one int64", operands)
        return OPAQUE


@dataclass(frozen=True)
class CheckSize(Effect):
    """A shape guard on late sizes: it ends the call with the message `otherwise` if `size` is negative.

    It precedes the nodes that rely on it.
    """

    size: Size
    otherwise: str = field(repr=False)


@dataclass(frozen=True)
class LoopVariable(Control):
    """A buffer that a loop rewrites, and that starts as a copy of the first operand.

    In a nested loop, the second operand is the outer loop's head. If it `grows`, its size changes between iterations.
    """

    name: str
    grows: bool

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@dataclass(frozen=True)
class LoopHead(Marker):
    """The top of a loop, which runs for as long as its operand, a `LoopVariable` of one bool, is true."""

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(operands == (FLAG,), "one bool", operands)
        return OPAQUE


@dataclass(frozen=True)
class VariableRead(Control):
    """The base class of a variable's value, which is the first operand's buffer as a tensor of `type`."""

    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 2 and operands[0].dtype is self.type.dtype, "a variable and a marker", operands)
        return self.type


@dataclass(frozen=True)
class Carried(VariableRead):
    """A variable's value when an iteration begins, like a phi. The operands are `(variable, head)`."""


@dataclass(frozen=True)
class Final(VariableRead):
    """A variable's value when the loop has ended. The operands are `(variable, repeat)`."""


@dataclass(frozen=True)
class Next(Control):
    """The value that a variable takes when an iteration ends. The operands are `(variable, head, value)`.

    With a `row`, the value replaces only that position of the variable's first axis. If it `has_several_rows`, its own
    first axis runs along that one, from `row` on.
    """

    row: Size | None = None
    has_several_rows: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 3 and operands[0].dtype is operands[2].dtype, "a variable's type", operands)
        return operands[2]


@dataclass(frozen=True)
class Repeat(Effect):
    """The end of a loop's body. The operands are its head, and then a `Next` for each variable."""


def is_late(size: Size) -> bool:
    """Tell whether `size` depends on a late size."""
    return any(late_symbols_in(size))


def late_symbols_in(x: object) -> Iterator[LateSymbol]:
    """Yield the late sizes that a size, a shape, a type or an operator mentions."""
    if isinstance(x, Expr):
        yield from (symbol for symbol in x.variables if isinstance(symbol, LateSymbol))
    elif isinstance(x, tuple):
        for item in x:
            yield from late_symbols_in(item)
    elif is_dataclass(x):
        for attribute in fields(x):
            yield from late_symbols_in(getattr(x, attribute.name))
