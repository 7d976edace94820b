"""Generates the code that checks a call's inputs and arena, and fills in its step table and its record."""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import constant_text
from tensorglass.export.interface import DTYPE_CODES, MAX_RANK, TENSOR_WORDS, ExportStatus, RunOptionField, TensorField
from tensorglass.export.runtime.frames import FrameParts, attach_block, reserve_block
from tensorglass.export.runtime.functions import (
    GeneratedFunction,
    call_for_int,
    copy_array,
    each_record,
    is_set,
    is_zero,
    items_of,
    length_of,
    option,
    return_if,
    return_if_failed,
)
from tensorglass.export.runtime.messages import fail, set_error
from tensorglass.export.runtime.records import (
    FrameField,
    ModelField,
    OperandField,
    RegionField,
    ShapeCheckField,
    SymbolField,
    VariantField,
)
from tensorglass.ir.types import DType
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.program.abi import RUN_TAPE, CallField, TapeField
from tensorglass.runtime.layout import REQUIRED_ALIGNMENT


@GeneratedFunction
def lay_out(b: Builder, frame: Pointer, inputs: Pointer) -> None:
    """Check the inputs' types and shapes, and fill in the step table for them. Returns a status."""
    variant = FrameParts(b, frame).variant
    registers = b.pointer(frame[FrameField.SHAPE_REGISTERS])
    copy_array(b, variant[VariantField.SHAPE_REGISTERS], registers)
    with each_record(b, variant[VariantField.INPUTS]) as (position, expected):
        given = inputs + position * TENSOR_WORDS
        _check_description(b, expected, given)
        first = registers + expected[OperandField.FIRST_REGISTER]
        first[0] = given[TensorField.RANK]
        with b.loop(b.minimum(given[TensorField.RANK], expected[TensorField.RANK])) as axis:
            first[axis + 1] = (given + TensorField.SHAPE)[axis]
    _run_whole_tape(b, variant[VariantField.SHAPE_TAPE], registers)
    with each_record(b, variant[VariantField.SHAPE_CHECKS]) as (_, check):
        has_failed = is_zero(b, registers[check[ShapeCheckField.REGISTER]])
        with b.when(has_failed):
            set_error(b, check[ShapeCheckField.MESSAGE], registers, inputs)
            b.return_early(ExportStatus.BAD_INPUT)
    _fill_table(b, frame, registers)


def _check_description(b: Builder, expected: Pointer, given: Pointer) -> None:
    """Fail unless an input has the right type, and a rank for which its `shape` has room."""
    name = expected[TensorField.NAME]
    with b.when(~b.equal(given[TensorField.DTYPE], expected[TensorField.DTYPE])):
        dtypes = (_dtype_name(b, x[TensorField.DTYPE]) for x in (expected, given))
        fail(b, ExportStatus.BAD_INPUT, "Input '{text}' should be {text}, but is {text}.", name, *dtypes)
    rank = given[TensorField.RANK]
    with b.when((rank < 0) | (rank > MAX_RANK)):
        message = "Input '{text}' should have {number} dimensions, but its rank is {number}."
        fail(b, ExportStatus.BAD_INPUT, message, name, expected[TensorField.RANK], rank)


@GeneratedFunction
def _dtype_name(b: Builder, code: Value) -> Value:
    for dtype, known in DTYPE_CODES.items():
        return_if(b, b.equal(code, known), constant_text(b, dtype.label))
    return constant_text(b, "of no known type")


def _run_whole_tape(b: Builder, tape: Value, registers: Pointer) -> None:
    b.call(RUN_TAPE, items_of(b, tape), registers, 0, length_of(b, tape) // len(TapeField))


def _fill_table(b: Builder, frame: Pointer, registers: Pointer) -> None:
    """Run the step table's tape on the shape tape's sizes, unless the frame's last call has left just that table."""
    parts = FrameParts(b, frame)
    variant = parts.variant
    table = parts.table
    is_stale = b.variable(is_zero(b, frame[FrameField.HAS_TABLE]) | is_set(b, variant[VariantField.HAS_LATE_SIZES]))
    with each_record(b, variant[VariantField.SYMBOLS]) as (_, symbol):
        is_stale.value |= ~b.equal(table[symbol[SymbolField.WORD]], registers[symbol[SymbolField.REGISTER]])
    with b.when(is_stale.value):
        copy_array(b, variant[VariantField.TABLE], table)
        table[variant[VariantField.THREADS_WORD]] = parts.model[ModelField.THREADS]
        with each_record(b, variant[VariantField.SYMBOLS]) as (_, symbol):
            table[symbol[SymbolField.WORD]] = registers[symbol[SymbolField.REGISTER]]
        _run_whole_tape(b, variant[VariantField.TAPE], table)
        frame[FrameField.HAS_TABLE] = 1


@GeneratedFunction
def bind_inputs(b: Builder, frame: Pointer, inputs: Pointer) -> None:
    """Check the inputs' memory, and put their addresses in the call's record. Returns a status."""
    parts = FrameParts(b, frame)
    with each_record(b, parts.variant[VariantField.INPUTS]) as (position, expected):
        given = inputs + position * TENSOR_WORDS
        data = given[TensorField.DATA]
        needed = parts.table[expected[OperandField.BYTES_WORD]]
        name = expected[TensorField.NAME]
        with b.when(is_zero(b, data) & (needed > 0)):
            fail(b, ExportStatus.BAD_INPUT, "Input '{text}' has no data.", name)
        with b.when(given[TensorField.BYTES] < needed):
            message = "Input '{text}' has {number} bytes, but its shape calls for {number}."
            fail(b, ExportStatus.BAD_INPUT, message, name, given[TensorField.BYTES], needed)
        with b.when(is_misaligned(b, expected, data) & (needed > 0)):
            message = "Input '{text}' should lie at a multiple of {number} bytes."
            fail(b, ExportStatus.BAD_INPUT, message, name, expected[OperandField.ITEM_BYTES])
        pinned = expected[OperandField.PINNED]
        with b.when(is_set(b, pinned)), b.when(is_set(b, call_for_int(b, "memcmp", data, pinned, needed))):
            message = "Input '{text}' decides a shape or an axis. The engine was compiled for the values {text} only."
            fail(b, ExportStatus.BAD_INPUT, message, name, expected[OperandField.PINNED_TEXT])
        parts.call[expected[OperandField.SLOT]] = data


def is_misaligned(b: Builder, operand: Pointer, data: Value) -> Value:
    return is_set(b, data % operand[OperandField.ITEM_BYTES])


@GeneratedFunction
def bind_arena(b: Builder, frame: Pointer, options: Pointer) -> None:
    """Point the call's record at the caller's arena, or else at the frame's own. Returns a status."""
    parts = FrameParts(b, frame)
    needed = parts.table[parts.variant[VariantField.ARENA_WORD]]
    limit = parts.model[ModelField.MEMORY_LIMIT]
    with b.when(is_set(b, limit) & (needed > limit)):
        message = "These shapes need an arena of {number} bytes, but memory_limit is {number}."
        fail(b, ExportStatus.OUT_OF_MEMORY, message, needed, limit)
    lent = option(b, options, RunOptionField.ARENA)
    frame[FrameField.IS_ARENA_LENT] = b.convert(is_set(b, lent), DType.I64)
    with b.when(is_zero(b, lent)):
        return_if_failed(b, reserve_block(b, parts.mapping(CallField.ARENA), needed))
        attach_block(parts, CallField.ARENA)
        b.return_early(ExportStatus.OK)

    size = b.maximum(options[RunOptionField.ARENA_BYTES], 0)
    to_cache_line = -lent & (ALIGNMENT - 1)
    skipped = b.where(to_cache_line + needed <= size, to_cache_line, -lent & (REQUIRED_ALIGNMENT - 1))
    with b.when(skipped + needed > size):
        message = "These shapes need an arena of {number} bytes, but this one has {number}."
        fail(b, ExportStatus.TOO_SMALL, message, skipped + needed, size)
    parts.call[CallField.ARENA] = lent + skipped
    parts.call[CallField.ARENA_BYTES] = size - skipped


@GeneratedFunction
def check_apart(b: Builder, frame: Pointer, inputs: Pointer, outputs: Pointer) -> None:
    """Fail if any of the caller's memory that the call writes overlaps any other that it uses."""
    parts = FrameParts(b, frame)
    regions = b.pointer(frame[FrameField.REGIONS])
    count = b.variable(0)

    def add_region(start: Value, size: Value, is_written: Value | int, label: Value) -> None:
        with b.when(is_set(b, start) & (size > 0)):
            region = regions + count.value * len(RegionField)
            for field, value in zip(RegionField, (start, size, is_written, label), strict=True):
                region[field] = value
            count.value += 1

    with each_record(b, parts.variant[VariantField.INPUTS]) as (position, operand):
        data = (inputs + position * TENSOR_WORDS)[TensorField.DATA]
        size = parts.table[operand[OperandField.BYTES_WORD]]
        add_region(data, size, operand[OperandField.IS_WRITTEN], operand[OperandField.LABEL])
    with each_record(b, parts.variant[VariantField.OUTPUTS]) as (position, operand):
        given = outputs + position * TENSOR_WORDS
        is_late = is_set(b, operand[OperandField.LATE_AXES])
        size = b.where(is_late, given[TensorField.BYTES], parts.table[operand[OperandField.BYTES_WORD]])
        add_region(given[TensorField.DATA], size, 1, operand[OperandField.LABEL])
    with b.when(is_set(b, frame[FrameField.IS_ARENA_LENT])):
        add_region(parts.call[CallField.ARENA], parts.call[CallField.ARENA_BYTES], 1, constant_text(b, "the arena"))

    with b.loop(count.value) as n:
        written = regions + n * len(RegionField)
        with b.when(is_set(b, written[RegionField.IS_WRITTEN])), b.loop(count.value) as m:
            other = regions + m * len(RegionField)
            starts = [x[RegionField.START] for x in (written, other)]
            ends = [x[RegionField.START] + x[RegionField.BYTES] for x in (written, other)]
            with b.when(~b.equal(n, m) & (b.maximum(*starts) < b.minimum(*ends))):
                message = "The call would overwrite {text}, since {text} shares memory with it."
                fail(b, ExportStatus.BAD_INPUT, message, other[RegionField.LABEL], written[RegionField.LABEL])
