"""What a compiled model takes and gives, as flat lists, and how a call's shapes decide the symbolic sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.errors import InputError
from tensorglass.ir.sizes import Size, Symbol, evaluate, stride_along, variables
from tensorglass.ir.types import TensorType


@dataclass(frozen=True)
class Argument:
    """A tensor of some type, an integer that is a size, or, with neither, an object that only fallbacks use."""

    name: str
    type: TensorType | None = None
    size: Size | None = None


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Argument, ...]
    # For each output, its axes from the outermost in memory to the innermost, which is the order of its buffer's.
    output_orders: tuple[tuple[int, ...], ...]

    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        """Solve for the symbols, given each argument's shape. A size's shape is its value, and an object's is empty."""
        sizes: dict[Symbol, int] = {}
        origins: dict[Symbol, str] = {}
        pending = []
        for argument, shape in zip(self.arguments, shapes, strict=True):
            expected = argument.type.shape if argument.type else () if argument.size is None else (argument.size,)
            if len(shape) != len(expected):
                raise _mismatch(argument, shape, f"It has {len(shape)} dimensions, not {len(expected)}.")
            pending += [(argument, shape, axis, size) for axis, size in enumerate(expected)]
        for argument, shape, axis, size in sorted(pending, key=lambda item: len(variables(item[3]))):
            for symbol in variables(size):
                assert isinstance(symbol, Symbol)
                if symbol not in sizes and isinstance(step := stride_along(size, symbol), int):
                    sizes[symbol] = (shape[axis] - evaluate(size, sizes | {symbol: 0})) // step
                    origins[symbol] = f"dimension {axis} of '{argument.name}'"
                    low, high = (
                        end if end is None else evaluate(size, sizes | {symbol: end})
                        for end in (symbol.low, symbol.high)
                    )
                    if not symbol.low <= sizes[symbol] <= (sizes[symbol] if symbol.high is None else symbol.high):
                        span = f"at least {low}" if high is None else f"from {low} to {high}"
                        raise _mismatch(argument, shape, f"Dimension {axis} must be {span}, not {shape[axis]}.")
        for argument, shape, axis, size in pending:
            if shape[axis] != (wanted := evaluate(size, sizes)):
                problem = f"Dimension {axis} must be {wanted}, not {shape[axis]}"
                if isinstance(size, int):
                    raise _mismatch(argument, shape, f"{problem}. To let it vary, compile with dynamic_shapes.")
                deciding = " and ".join(sorted(origins[s] for s in origins if s in variables(size)))
                raise _mismatch(argument, shape, f"{problem}, since it is {size}, which {deciding} decides.")
        return sizes


def _mismatch(argument: Argument, shape: Sequence[int], detail: str) -> InputError:
    expected = list(argument.type.shape) if argument.type else [argument.size]
    return InputError(f"Input '{argument.name}' should have shape {expected}, but has {list(shape)}. {detail}")
