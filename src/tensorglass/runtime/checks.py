"""The errors for the checks that kernels make on indices and divisors, and the launcher on late sizes."""

from collections.abc import Mapping

from tensorglass.errors import DivisionByZero, IndexOutOfRange, InputError, TensorglassError
from tensorglass.ir.graph import Source
from tensorglass.ir.sizes import Size, Symbol, variables
from tensorglass.program.program import GuardStep, KernelStep, Program, SizeStep, Step, loops_in


class LateGuardFailed(InputError):
    """A size that the data decides broke a shape guard.

    It has the guard's late sizes by name: `loop_sizes` change from one iteration to the next, and `sizes` don't.
    It `is_unforeseen` if a program that is compiled with this knowledge might take the call.
    """

    sizes: dict[str, int]
    loop_sizes: dict[str, int]
    is_unforeseen: bool


def failed_guard(program: Program, step: GuardStep | SizeStep, known: dict[Symbol, int]) -> LateGuardFailed:
    """Make the error for a failed guard or a negative size, given the late sizes that the call has read."""
    involved = {symbol: value for symbol, value in known.items() if symbol in variables(guarded_size(step))}
    error = LateGuardFailed(guard_message(step, involved))
    repeated = [program.steps[number] for loop in loops_in(program.steps) for number in loop]
    changing = {x.symbol for x in repeated if isinstance(x, SizeStep)}
    error.sizes = {symbol.name: value for symbol, value in involved.items() if symbol not in changing}
    error.loop_sizes = {symbol.name: value for symbol, value in involved.items() if symbol in changing}
    error.is_unforeseen = any(symbol in changing or value != symbol.hint for symbol, value in involved.items())
    return error


def guarded_size(step: GuardStep | SizeStep) -> Size:
    return step.size if isinstance(step, GuardStep) else step.symbol.expr


def guard_message(step: GuardStep | SizeStep, known: Mapping[Symbol, int | str]) -> str:
    """Word a failed guard or a negative size. Here and below, an export to C passes a blank in place of each number."""
    involved = variables(guarded_size(step))
    values = ", ".join(f"{symbol} = {value}" for symbol, value in known.items() if symbol in involved)
    otherwise = step.otherwise if isinstance(step, GuardStep) else "it is negative"
    return f"The model can't take the sizes that this call's data gives ({values}): {otherwise}."


def failed_check(step: Step, check: int, index: int, extent: int) -> TensorglassError:
    """Make the error for a kernel's record of a failed check. Checks count from 1, and a divisor's has no extent."""
    assert isinstance(step, KernelStep)
    source = step.checks[check - 1]
    if extent < 0:
        return DivisionByZero(by_zero_message(source))
    return IndexOutOfRange(out_of_range_message(source, index, extent))


def by_zero_message(source: Source) -> str:
    return f"Integer division by zero, in {source}."


def out_of_range_message(source: Source, index: int | str, extent: int | str) -> str:
    return f"Index {index} is out of range for a dimension of size {extent}, in {source}."
