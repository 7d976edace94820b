"""Generates the native code that computes a call's sizes, offsets and task counts, by running a program's tape."""

from tensorglass.backends.cpu.builder import Builder, Pointer, StackSlot, Value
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
        right = table[instruction[TapeField.RIGHT]]
        x = _saturated(b, left)
        y = _saturated(b, right)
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
        with b.when(b.equal(op, TapeOp.LESS)):
            result.value = b.convert(x < y, DType.I64)
        with b.when(op >= TapeOp.TO_FLOAT, likely=False):
            _emit_formula_operation(b, op, left, right, result)
        table[instruction[TapeField.RESULT]] = result.value


def _emit_formula_operation(b: Builder, op: Value, left: Value, right: Value, result: StackSlot) -> None:
    """Emit the operations that only size formulas use, most of which take two words as the bits of floats."""
    x = b.reinterpret(left, DType.F64)
    y = b.reinterpret(right, DType.F64)
    limit = float(MAX_TAPE_VALUE)
    cheap = {
        TapeOp.TO_FLOAT: b.convert(left, DType.F64),
        TapeOp.TO_INTEGER: b.convert(b.minimum(b.maximum(x, -limit), limit), DType.I64),
        TapeOp.KEEP_IF: b.where(b.equal(right, 0), 0, left),
        TapeOp.BITWISE_OR: left | right,
        TapeOp.FLOAT_ADD: x + y,
        TapeOp.FLOAT_MULTIPLY: x * y,
        TapeOp.FLOAT_DIVIDE: x / y,
        TapeOp.FLOAT_LESS: b.convert(x < y, DType.I64),
    }
    for code, value in cheap.items():
        result.value = b.where(b.equal(op, code), b.reinterpret(value, DType.I64), result.value)
    for code in (code for code in TapeOp if code >= TapeOp.POW):
        operands = (x, y) if code in (TapeOp.POW, TapeOp.FMOD) else (x,)
        with b.when(b.equal(op, code)):
            result.value = b.reinterpret(b.library_call(code.name.lower(), *operands), DType.I64)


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
