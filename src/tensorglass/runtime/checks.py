"""The errors for the checks that kernels make on indices and divisors."""

from tensorglass.errors import DivisionByZero, IndexOutOfRange, TensorglassError
from tensorglass.program.program import KernelStep, Step


def failed_check(step: Step, check: int, index: int, extent: int) -> TensorglassError:
    """Make the error for a kernel's record of a failed check. Checks count from 1, and a divisor's has no extent."""
    assert isinstance(step, KernelStep)
    source = step.checks[check - 1]
    if extent < 0:
        return DivisionByZero(f"Integer division by zero, in {source}.")
    return IndexOutOfRange(f"Index {index} is out of range for a dimension of size {extent}, in {source}.")
