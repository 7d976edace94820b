"""What a compiled model takes and gives, as flat lists, and how a call's shapes decide the symbolic sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import InputError
from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Size, Symbol, evaluate, stride_along, variables
from tensorglass.ir.types import DType
from tensorglass.program.formulas import ShapeGuard, SizeFormula


@dataclass(frozen=True)
class Argument:
    """One argument: a tensor that kernels read, an integer that is a size, or an object that only fallbacks use.

    A size has no `dtype`, and its `shape` is its value. An object's `shape` is None, unless it is a tensor.
    """

    name: str
    shape: Shape | None = None
    dtype: DType | None = None
    # The host's name for the type of a tensor that kernels can't hold.
    foreign_dtype: str = ""
    # Whether the model reads the storage under the tensor, and so depends on how it is laid out.
    shows_layout: bool = False
    # Whether the model writes to it after something that would copy it if it had other strides.
    row_major: bool = False
    # The elements that it must have, since they decide a shape or an axis.
    pinned: tuple[float, ...] | None = None

    def check_pinned(self, x: Any) -> None:
        """Raise `InputError` if the engine was specialized for other values of this argument than `x` has."""
        # Compared as text, so that NaN equals itself.
        if self.pinned is not None and (values := str(x.reshape(-1).tolist())) != str(list(self.pinned)):
            raise InputError(
                f"Input '{self.name}' decides a shape or an axis. The engine was compiled for the values "
                f"{list(self.pinned)}, and this call has {values}."
            )


@dataclass(frozen=True)
class Signature:
    """A program's flat arguments and outputs, with the rules that give and limit its symbolic sizes."""

    arguments: tuple[Argument, ...]
    # For each output, its axes from the outermost in memory to the innermost, which is the order of its buffer's.
    output_orders: tuple[tuple[int, ...], ...]
    # Further sizes, which Python computes from the others.
    derived: tuple[tuple[Symbol, SizeFormula], ...] = ()
    guards: tuple[ShapeGuard, ...] = ()

    def example_sizes(self) -> dict[Symbol, int]:
        """Give each symbolic size the value that it had in the example. A static program has none."""
        given = variables(*(size for argument in self.arguments for size in argument.shape or ()))
        return {s: s.hint for s in (*given, *dict(self.derived)) if isinstance(s, Symbol)}

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        """Work out each symbolic size from the arguments' shapes. Raises `InputError` if they can't be served."""
        sizes = self._bind(shapes)
        given = dict(sizes)
        try:
            for symbol, formula in self.derived:
                sizes[symbol] = formula.word(sizes)
            reason = next((c.otherwise for c in self.guards if not c.holds.compute(sizes)), None)
        except (ArithmeticError, ValueError, TypeError) as error:
            reason = f"the model's arithmetic on them fails ({error})"
        if reason is not None:
            listed = zip(self.arguments, shapes, strict=True)
            inputs = ", ".join(f"'{x.name}' {list(shape)}" for x, shape in listed if variables(*x.shape or ()))
            values = ", ".join(f"{symbol} = {value}" for symbol, value in given.items())
            raise InputError(f"The engine can't take the shapes {inputs}, where {values}: {reason}.")
        return sizes

    def why_unfit(self, shapes: Sequence[Sequence[int]], values: Sequence[Any] | None = None) -> str | None:
        """Say why arguments with these shapes and values can't be served. None if they can."""
        try:
            self.sizes_for(shapes)
            for argument, x in zip(self.arguments, values or (), strict=False):
                argument.check_pinned(x)
        except InputError as error:
            return str(error)
        return None

    def _bind(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        """Solve for the symbols in the declared shapes, and check that every dimension then matches."""
        sizes: dict[Symbol, int] = {}
        origins: dict[Symbol, str] = {}
        pending = []
        for argument, shape in zip(self.arguments, shapes, strict=True):
            expected = argument.shape or ()
            if len(shape) != len(expected):
                raise _mismatch(argument, shape, f"It has {len(shape)} dimensions, not {len(expected)}.")
            pending += [(argument, shape, axis, size) for axis, size in enumerate(expected)]
        # Dimensions with the fewest symbols come first, so each later one has only one unknown.
        for argument, shape, axis, size in sorted(pending, key=lambda item: len(variables(item[3]))):
            for symbol in variables(size):
                assert isinstance(symbol, Symbol)
                if symbol not in sizes and isinstance(step := stride_along(size, symbol), int):
                    sizes[symbol] = (shape[axis] - evaluate(size, sizes | {symbol: 0})) // step
                    origins[symbol] = f"dimension {axis} of '{argument.name}'"
                    if sizes[symbol] < symbol.low or (symbol.high is not None and sizes[symbol] > symbol.high):
                        span = _allowed_range(size, symbol, sizes)
                        raise _mismatch(argument, shape, f"Dimension {axis} must be {span}, not {shape[axis]}.")
        for argument, shape, axis, size in pending:
            if shape[axis] != (wanted := evaluate(size, sizes)):
                problem = f"Dimension {axis} must be {wanted}, not {shape[axis]}"
                if isinstance(size, int):
                    raise _mismatch(argument, shape, f"{problem}. To let it vary, compile with dynamic_shapes.")
                deciding = " and ".join(sorted(origins[s] for s in origins if s in variables(size)))
                raise _mismatch(argument, shape, f"{problem}, since it is {size}, which {deciding} decides.")
        return sizes


def _allowed_range(size: Size, symbol: Symbol, sizes: dict[Symbol, int]) -> str:
    """Say which values a dimension can have, given the range of the symbol in it."""
    low = evaluate(size, sizes | {symbol: symbol.low})
    if symbol.high is None:
        return f"at least {low}"
    return f"from {low} to {evaluate(size, sizes | {symbol: symbol.high})}"


def _mismatch(argument: Argument, shape: Sequence[int], detail: str) -> InputError:
    expected = list(argument.shape or ())
    return InputError(f"Input '{argument.name}' should have shape {expected}, but has {list(shape)}. {detail}")
