"""What a compiled model takes and gives, as flat lists, and how a call's shapes decide the symbolic sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tensorglass.errors import InputError
from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Size, Symbol, stride_along, variables
from tensorglass.ir.types import DType
from tensorglass.program.formula_tape import FormulaCompiler
from tensorglass.program.formulas import ShapeGuard, SizeFormula
from tensorglass.program.tape import SHAPE_BLANK, Tape, TapeCheck, Word, blank, fill_blanks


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
    # Further sizes, which formulas compute from the others.
    derived: tuple[tuple[Symbol, SizeFormula], ...] = ()
    guards: tuple[ShapeGuard, ...] = ()

    def example_sizes(self) -> dict[Symbol, int]:
        """Give each symbolic size the value that it had in the example. A static program has none."""
        given = variables(*(size for argument in self.arguments for size in argument.shape or ()))
        return {s: s.hint for s in (*given, *dict(self.derived)) if isinstance(s, Symbol)}

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        """Work out each symbolic size from the arguments' shapes. Raises `InputError` if they can't be served.

        This needs no generated code: on known shapes, the tape's builder folds every check to a constant.
        """
        tape = Tape(late=(), known={})
        for failed in self.checks(tape, [len(shape) for shape in shapes], shapes):
            raise InputError(fill_blanks(failed.otherwise, (), shapes))
        return cast(dict[Symbol, int], tape.known)

    def why_unfit(self, shapes: Sequence[Sequence[int]], values: Sequence[Any] | None = None) -> str | None:
        """Say why arguments with these shapes and values can't be served. None if they can."""
        try:
            self.sizes_for(shapes)
            for argument, x in zip(self.arguments, values or (), strict=False):
                argument.check_pinned(x)
        except InputError as error:
            return str(error)
        return None

    def checks(self, tape: Tape, ranks: Sequence[Word], shapes: Sequence[Sequence[Word]]) -> Iterator[TapeCheck]:
        """Bind each symbolic size on `tape`, and yield the checks that a call must pass, the first to report first.

        A check that is known to hold is left out. Every shape check of an engine, from Python or C, is written here.
        """
        for position, (argument, rank) in enumerate(zip(self.arguments, ranks, strict=True)):
            expected = len(argument.shape or ())
            if (holds := tape.equal(rank, expected)) != 1:
                yield self._mismatch(holds, position, f"It has {rank} dimensions, not {expected}.")
        yield from self._dimension_checks(tape, shapes)
        yield from self._guard_checks(tape)

    def _dimension_checks(self, tape: Tape, shapes: Sequence[Sequence[Word]]) -> Iterator[TapeCheck]:
        """Solve for the symbols in the declared shapes, and check that every dimension then matches."""
        origins: dict[Symbol, str] = {}
        dimensions = [
            (position, axis, size, shapes[position][axis])
            for position, argument in enumerate(self.arguments)
            for axis, size in enumerate(argument.shape or ())
        ]
        # Dimensions with the fewest symbols come first, so each later one has only one unknown.
        for position, axis, size, extent in sorted(dimensions, key=lambda item: len(variables(item[2]))):
            for symbol in variables(size):
                assert isinstance(symbol, Symbol)
                if symbol not in tape.known and isinstance(step := stride_along(size, symbol), int):
                    tape.known[symbol] = tape.floor_divide(extent - tape.size_at(size, symbol, 0), step)
                    origins[symbol] = f"dimension {axis} of '{self.arguments[position].name}'"
                    if (holds := _is_in_range(tape, symbol)) != 1:
                        span = _allowed_range(tape, size, symbol)
                        yield self._mismatch(holds, position, f"Dimension {axis} must be {span}, not {extent}.")
        for position, axis, size, extent in dimensions:
            wanted = tape.size(size)
            if (holds := tape.equal(extent, wanted)) != 1:
                deciding = " and ".join(sorted(origins[s] for s in origins if s in variables(size)))
                reason = f", since it is {size}, which {deciding} decides."
                if isinstance(size, int):
                    reason = ". To let it vary, compile with dynamic_shapes."
                yield self._mismatch(holds, position, f"Dimension {axis} must be {wanted}, not {extent}{reason}")

    def _guard_checks(self, tape: Tape) -> Iterator[TapeCheck]:
        """Compute the derived sizes, and check the shape guards."""
        given = dict(tape.known)
        for holds, reason in self._guard_reasons(tape):
            varying = [(n, x) for n, x in enumerate(self.arguments) if variables(*x.shape or ())]
            inputs = ", ".join(f"'{x.name}' {blank(n, SHAPE_BLANK)}" for n, x in varying)
            values = ", ".join(f"{symbol} = {value}" for symbol, value in given.items())
            yield TapeCheck(holds, f"The engine can't take the shapes {inputs}, where {values}: {reason}.")

    def _guard_reasons(self, tape: Tape) -> Iterator[TapeCheck]:
        """Yield the checks of `_guard_checks`, with only the last clause of each message."""
        formulas = FormulaCompiler(tape)
        for symbol, formula in self.derived:
            tape.known[symbol] = formulas.word(formula)
            yield from formulas.take_checks()
        for guard in self.guards:
            holds = formulas.truth(guard.holds)
            yield from formulas.take_checks()
            if holds != 1:
                yield TapeCheck(holds, guard.otherwise)

    def _mismatch(self, holds: Word, position: int, detail: str) -> TapeCheck:
        argument = self.arguments[position]
        expected = list(argument.shape or ())
        given = blank(position, SHAPE_BLANK)
        return TapeCheck(holds, f"Input '{argument.name}' should have shape {expected}, but has {given}. {detail}")


def _is_in_range(tape: Tape, symbol: Symbol) -> Word:
    value = tape.symbol(symbol)
    return tape.at_least(value, symbol.low) * (1 if symbol.high is None else tape.less(value, symbol.high + 1))


def _allowed_range(tape: Tape, size: Size, symbol: Symbol) -> str:
    """Say which values a dimension can have, given the range of the symbol in it."""
    low = tape.size_at(size, symbol, symbol.low)
    if symbol.high is None:
        return f"at least {low}"
    return f"from {low} to {tape.size_at(size, symbol, symbol.high)}"
