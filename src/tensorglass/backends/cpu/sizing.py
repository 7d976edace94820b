"""Generates the native code that computes a call's sizes, offsets and task counts, by running a program's tape."""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.ir.types import DType
from tensorglass.program.abi import MAX_TAPE_VALUE, RUN_TAPE, CallField, TapeField, TapeOp


def emit_run_tape(b: Builder) -> None:
    """Emit `run_tape(tape, table, first, end)`, which runs the instructions `first..end` on the table's words.

    Arithmetic saturates, so a size that is too large for 64 bits still asks for more memory than there is.
    """
    tape = b.pointer(b.parameters[0])
    table = b.pointer(b.parameters[1])
    with b.loop(b.parameters[3], start=b.parameters[2]) as position:
        instruction = tape + position * len(TapeField)
        op = instruction[TapeField.OP]
        left = table[instruction[TapeField.LEFT]]
        x = _saturated(b, left)
        y = _saturated(b, table[instruction[TapeField.RIGHT]])
        result = b.variable(left)  # A move keeps all the bits, which may be those of a float.
        with b.when(b.equal(op, TapeOp.ADD)):
            result.value = _saturated(b, x + y)
        with b.when(b.equal(op, TapeOp.MULTIPLY)):
            estimate = b.convert(x, DType.F64) * b.convert(y, DType.F64)
            bounded = b.where(estimate < -float(MAX_TAPE_VALUE), -MAX_TAPE_VALUE, x * y)
            result.value = b.where(estimate > float(MAX_TAPE_VALUE), MAX_TAPE_VALUE, bounded)
        with b.when(b.equal(op, TapeOp.DIVIDE)):
            divisor = b.maximum(y, 1)
            result.value = b.binary("quotient", b.where(x < 0, x - divisor + 1, x), divisor)
        with b.when(b.equal(op, TapeOp.MAXIMUM)):
            result.value = b.maximum(x, y)
        with b.when(b.equal(op, TapeOp.MINIMUM)):
            result.value = b.minimum(x, y)
        table[instruction[TapeField.RESULT]] = result.value


def emit_size_step(b: Builder, call: Pointer, table: Pointer, arguments: Pointer) -> None:
    """Emit a size step: move a kernel's result to its symbol's register, and run that symbol's section of the tape.

    It also runs any earlier sections that a branch has skipped, since this one may place its buffers above theirs.
    """
    slot, offset, register, first, end = (arguments[n] for n in range(5))
    table[register] = _saturated(b, b.pointer(call[slot] + offset)[0])
    b.call(RUN_TAPE, call[CallField.TAPE], table, b.minimum(call[CallField.TAPE_POSITION], first), end)
    call[CallField.TAPE_POSITION] = end


def _saturated(b: Builder, x: Value) -> Value:
    return b.minimum(b.maximum(x, -MAX_TAPE_VALUE), MAX_TAPE_VALUE)
