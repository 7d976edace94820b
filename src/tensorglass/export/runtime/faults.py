"""Generates what follows a step's fault: more memory for it, or an error. It mirrors `NativeExecutable`."""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.export.interface import ExportStatus
from tensorglass.export.runtime.frames import FrameParts, attach_block, grow_block
from tensorglass.export.runtime.functions import GeneratedFunction, each_record, is_set, items_of, return_if_failed
from tensorglass.export.runtime.messages import fail, set_error
from tensorglass.export.runtime.records import (
    FrameField,
    KernelCheckField,
    MappingField,
    ModelField,
    StepFaultField,
    VariantField,
)
from tensorglass.program.abi import CallField, StepField, StepKind
from tensorglass.runtime.native.executable import GROWTH


@GeneratedFunction
def handle_fault(b: Builder, frame: Pointer, stopped: Value) -> None:
    """Give a step the memory that it lacked, so that it can run again, or else return the status for its check."""
    parts = FrameParts(b, frame)
    step = b.pointer(items_of(b, parts.variant[VariantField.STEPS])[stopped])
    row = parts.table + stopped * len(StepField)
    kind = row[StepField.KIND]
    fault = parts.call[CallField.FAULT]
    parts.call[CallField.FAULT] = 0

    with b.when(kind <= StepKind.PARALLEL):
        is_by_zero = parts.call[CallField.FAULT_LIMIT] < 0
        with each_record(b, step[StepFaultField.CHECKS]) as (_, check):
            message = b.where(is_by_zero, check[KernelCheckField.BY_ZERO], check[KernelCheckField.OUT_OF_RANGE])
            with b.when(b.equal(check[KernelCheckField.FAULT], fault)):
                set_error(b, message, parts.call, 0)
        b.return_early(b.where(is_by_zero, ExportStatus.DIVISION_BY_ZERO, ExportStatus.INDEX_OUT_OF_RANGE))

    is_too_low = parts.table[step[StepFaultField.SIZE_WORD]] < step[StepFaultField.LOWEST_SIZE]
    with b.when(b.equal(kind, StepKind.GUARD) | (b.equal(kind, StepKind.SIZE) & is_too_low)):
        set_error(b, step[StepFaultField.MESSAGE], parts.table, 0)
        b.return_early(ExportStatus.BAD_INPUT)
    _make_room(b, frame, row[StepField.FUNCTION], row[StepField.TASKS], step[StepFaultField.SOURCE])


def _make_room(b: Builder, frame: Pointer, slot: Value, needed: Value, source: Value) -> None:
    """Grow the block in `slot` to hold `needed` bytes, or fail if that is the caller's or would pass the limit."""
    parts = FrameParts(b, frame)
    found = "The sizes that this call's data gives in {text}"
    is_lent = is_set(b, frame[FrameField.IS_ARENA_LENT])
    arena_bytes = parts.call[CallField.ARENA_BYTES]
    with b.when(b.equal(slot, CallField.ARENA) & is_lent):
        message = found + " need an arena of at least {number} bytes, but this one has {number}."
        fail(b, ExportStatus.TOO_SMALL, message, source, needed, arena_bytes)

    limit = parts.model[ModelField.MEMORY_LIMIT]
    total = b.variable(needed + b.where(is_lent, arena_bytes, 0))
    with b.loop(parts.variant[VariantField.CALL_WORDS]) as other, b.when(~b.equal(other, slot)):
        total.value += parts.mapping(other)[MappingField.BYTES]
    with b.when(is_set(b, limit) & (total.value > limit)):
        message = found + " need {number} bytes, but memory_limit is {number}."
        fail(b, ExportStatus.OUT_OF_MEMORY, message, source, total.value, limit)
    # Under a limit a block has no room to spare, so the blocks' sizes add up to what the call needs.
    return_if_failed(b, grow_block(b, parts.mapping(slot), b.where(is_set(b, limit), needed, needed * GROWTH)))
    attach_block(parts, slot)
