"""Generates the code that describes, allocates and delivers a call's outputs.

Kernels write most outputs straight into the caller's memory. One of a late size is copied out of the arena afterwards,
and one that kernels write in another order than row-major is copied out of a block of the frame's.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.export.interface import TENSOR_WORDS, ExportStatus, TensorField
from tensorglass.export.runtime.binding import is_misaligned
from tensorglass.export.runtime.frames import FrameParts, reserve_block
from tensorglass.export.runtime.functions import (
    GeneratedFunction,
    call_for_int,
    each_record,
    is_set,
    is_zero,
    items_of,
    return_if_failed,
)
from tensorglass.export.runtime.mappings import fail_for_memory
from tensorglass.export.runtime.messages import fail
from tensorglass.export.runtime.records import FrameField, MappingField, OperandField, VariantField
from tensorglass.ir.types import DType
from tensorglass.memory.planner import ALIGNMENT

UNKNOWN = -1


@contextmanager
def _each_output(b: Builder, parts: FrameParts, outputs: Pointer) -> Iterator[tuple[Value, Pointer, Pointer]]:
    """Emit the `with` body as a loop, and give it each output's position, its record and the caller's tensor."""
    with each_record(b, parts.variant[VariantField.OUTPUTS]) as (position, operand):
        yield position, operand, outputs + position * TENSOR_WORDS


@GeneratedFunction
def _describe(b: Builder, table: Pointer, operand: Pointer, tensor: Pointer, unknown_axes: Value) -> None:
    """Set a tensor's name, type and shape. `unknown_axes` has a bit for each extent that is not computed yet."""
    for field in (TensorField.NAME, TensorField.DTYPE, TensorField.RANK):
        tensor[field] = operand[field]
    with b.loop(operand[TensorField.RANK]) as axis:
        extent = table[items_of(b, operand[OperandField.EXTENT_WORDS])[axis]]
        (tensor + TensorField.SHAPE)[axis] = b.where(is_set(b, unknown_axes >> axis & 1), UNKNOWN, extent)


@GeneratedFunction
def plan_outputs(b: Builder, frame: Pointer, outputs: Pointer) -> None:
    """Describe each output as far as the inputs' shapes decide it, with the bytes that it takes."""
    parts = FrameParts(b, frame)
    with _each_output(b, parts, outputs) as (_, operand, tensor):
        late_axes = operand[OperandField.LATE_AXES]
        _describe(b, parts.table, operand, tensor, late_axes)
        size = parts.table[operand[OperandField.BYTES_WORD]]
        tensor[TensorField.BYTES] = b.where(is_set(b, late_axes), UNKNOWN, size)


@GeneratedFunction
def bind_outputs(b: Builder, frame: Pointer, outputs: Pointer) -> None:
    """Find memory for each output whose size is known, and put its address in the call's record. Returns a status."""
    parts = FrameParts(b, frame)
    with _each_output(b, parts, outputs) as (position, operand, tensor):
        is_known = is_zero(b, operand[OperandField.LATE_AXES])
        with b.when(is_known):
            return_if_failed(b, _provide(b, frame, position, operand, tensor))
            slot = operand[OperandField.SLOT]
            parts.call[slot] = tensor[TensorField.DATA]
            with b.when(is_set(b, operand[OperandField.STRIDE_WORDS])):
                size = parts.table[operand[OperandField.BYTES_WORD]]
                return_if_failed(b, reserve_block(b, parts.mapping(slot), size))
                parts.call[slot] = parts.mapping(slot)[MappingField.START]


@GeneratedFunction
def _provide(b: Builder, frame: Pointer, position: Value, operand: Pointer, tensor: Pointer) -> None:
    """Describe an output, and check the caller's memory for it or allocate some. Returns a status."""
    table = FrameParts(b, frame).table
    _describe(b, table, operand, tensor, 0)
    name = operand[TensorField.NAME]
    needed = table[operand[OperandField.BYTES_WORD]]
    with b.when(is_zero(b, tensor[TensorField.DATA])):
        allocated = b.stack_array(DType.I64, 1)
        with b.when(is_set(b, call_for_int(b, "posix_memalign", allocated, ALIGNMENT, b.maximum(needed, 1)))):
            fail_for_memory(b, needed)
        tensor[TensorField.DATA] = allocated[0]
        tensor[TensorField.BYTES] = needed
        b.pointer(frame[FrameField.ALLOCATED])[position] = 1
    with b.when(tensor[TensorField.BYTES] < needed):
        message = "Output '{text}' takes {number} bytes, but was given {number}."
        fail(b, ExportStatus.TOO_SMALL, message, name, needed, tensor[TensorField.BYTES])
    with b.when(is_misaligned(b, operand, tensor[TensorField.DATA]) & (needed > 0)):
        message = "Output '{text}' should lie at a multiple of {number} bytes."
        fail(b, ExportStatus.BAD_INPUT, message, name, operand[OperandField.ITEM_BYTES])


@GeneratedFunction
def deliver_outputs(b: Builder, frame: Pointer, outputs: Pointer) -> None:
    """Copy out each output that kernels did not write in the caller's memory. Returns a status."""
    parts = FrameParts(b, frame)
    table = parts.table
    with _each_output(b, parts, outputs) as (_, operand, tensor):
        _describe(b, table, operand, tensor, 0)  # If one is too small, the caller still learns the shapes of all.
    with _each_output(b, parts, outputs) as (position, operand, tensor):
        is_late = is_set(b, operand[OperandField.LATE_AXES])
        with b.when(is_late):
            return_if_failed(b, _provide(b, frame, position, operand, tensor))
        source = parts.call[operand[OperandField.SLOT]] + table[operand[OperandField.OFFSET_WORD]]
        size = table[operand[OperandField.BYTES_WORD]]
        is_permuted = is_set(b, operand[OperandField.STRIDE_WORDS])
        with b.when(is_late & ~is_permuted):
            b.call("memcpy", tensor[TensorField.DATA], source, size)
        with b.when(is_permuted & (size > 0)):
            _copy_to_row_major(b, table, operand, source, tensor)


@GeneratedFunction
def _copy_to_row_major(b: Builder, table: Pointer, operand: Pointer, source: Value, tensor: Pointer) -> None:
    """Copy an output that is not empty, and that lies at `source` with its operand's strides."""
    shape = tensor + TensorField.SHAPE
    stride_words = items_of(b, operand[OperandField.STRIDE_WORDS])
    item_bytes = operand[OperandField.ITEM_BYTES]
    last_axis = tensor[TensorField.RANK] - 1
    width = shape[last_axis]
    column_stride = table[stride_words[last_axis]]
    with b.loop(table[operand[OperandField.BYTES_WORD]] // (width * item_bytes)) as row:
        first = b.variable(0)
        rest = b.variable(row)
        with b.loop(last_axis) as from_end:
            axis = last_axis - 1 - from_end
            first.value += rest.value % shape[axis] * table[stride_words[axis]]
            rest.value //= shape[axis]
        for dtype in (DType.U8, DType.U16, DType.U32, DType.U64):
            with b.when(b.equal(item_bytes, dtype.size)):
                read = b.pointer(source, dtype) + first.value
                written = b.pointer(tensor[TensorField.DATA], dtype) + row * width
                with b.loop(width) as column:
                    written[column] = read[column * column_stride]


@GeneratedFunction
def settle_outputs(b: Builder, frame: Pointer, outputs: Pointer, status: Value) -> None:
    """Leave the outputs that the call has allocated to the caller, or free them if it has failed."""
    allocated = b.pointer(frame[FrameField.ALLOCATED])
    with _each_output(b, FrameParts(b, frame), outputs) as (position, _, tensor):
        with b.when(is_set(b, status) & is_set(b, allocated[position])):
            free_output(b, tensor)
        allocated[position] = 0


@GeneratedFunction
def free_output(b: Builder, tensor: Pointer) -> None:
    with b.when(is_set(b, tensor)):
        b.call("free", tensor[TensorField.DATA])
        tensor[TensorField.DATA] = 0
        tensor[TensorField.BYTES] = 0
