"""Generates the functions that plan a call and make one."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.export.interface import ExportStatus, RunOptionField
from tensorglass.export.runtime.binding import bind_arena, bind_inputs, check_apart, lay_out
from tensorglass.export.runtime.faults import handle_fault
from tensorglass.export.runtime.frames import FrameParts, free_blocks, give_back_frame, take_frame
from tensorglass.export.runtime.functions import (
    GeneratedFunction,
    is_set,
    is_zero,
    items_of,
    length_of,
    locked,
    option,
    return_if,
    return_if_failed,
)
from tensorglass.export.runtime.mappings import fail_for_memory
from tensorglass.export.runtime.messages import fail
from tensorglass.export.runtime.outputs import bind_outputs, deliver_outputs, plan_outputs, settle_outputs
from tensorglass.export.runtime.pool import default_float_mode, start_workers
from tensorglass.export.runtime.records import MappingField, ModelField, VariantField
from tensorglass.ir.types import DType
from tensorglass.program.abi import RUN, WORD, CallField, Timestamp
from tensorglass.program.randomness import GeneratorField


@GeneratedFunction
def plan_call(
    b: Builder,
    model: Pointer,
    inputs: Pointer,
    input_count: Value,
    outputs: Pointer,
    output_count: Value,
    arena_bytes: Pointer,
) -> Value:
    _check_count(b, model, VariantField.INPUTS, inputs, input_count)
    with b.when(is_set(b, outputs)):
        _check_count(b, model, VariantField.OUTPUTS, outputs, output_count)
    with _own_frame(b, model) as frame:
        status = lay_out(b, frame, inputs)
        parts = FrameParts(b, frame)
        with b.when(is_zero(b, status) & is_set(b, outputs)):
            plan_outputs(b, frame, outputs)
        with b.when(is_zero(b, status) & is_set(b, arena_bytes)):
            arena_bytes[0] = parts.table[parts.variant[VariantField.ARENA_WORD]]
    return status


@GeneratedFunction
def make_call(
    b: Builder,
    model: Pointer,
    inputs: Pointer,
    input_count: Value,
    outputs: Pointer,
    output_count: Value,
    options: Pointer,
) -> Value:
    _check_count(b, model, VariantField.INPUTS, inputs, input_count)
    _check_count(b, model, VariantField.OUTPUTS, outputs, output_count)
    with _own_frame(b, model) as frame:
        status = _call_in_frame(b, frame, inputs, outputs, options)
        settle_outputs(b, frame, outputs, status)
    return status


def _check_count(b: Builder, model: Pointer, field: VariantField, tensors: Pointer, count: Value) -> None:
    """Fail unless there is a model, and the caller has given a tensor for each of its inputs, or of its outputs."""
    with b.when(is_zero(b, model)):
        fail(b, ExportStatus.BAD_CALL, "The model is NULL. Open one first.")
    expected = length_of(b, b.pointer(model[ModelField.VARIANT])[field])
    given = b.where(is_zero(b, tensors), 0, count)
    with b.when(~b.equal(given, expected)):
        message = f"The number of {field.name.lower()} should be {{number}}, not {{number}}."
        fail(b, ExportStatus.BAD_CALL, message, expected, given)


@contextmanager
def _own_frame(b: Builder, model: Pointer) -> Iterator[Pointer]:
    """Emit the `with` body with a frame to itself, in the default floating-point mode. It must not return early."""
    frame = b.pointer(take_frame(b, model))
    with b.when(is_zero(b, frame)):
        fail(b, ExportStatus.OUT_OF_MEMORY, "The system refused the memory for a call's step table.")
    with default_float_mode(b):
        yield frame
    give_back_frame(b, frame)


@GeneratedFunction
def _call_in_frame(b: Builder, frame: Pointer, inputs: Pointer, outputs: Pointer, options: Pointer) -> Value:
    parts = FrameParts(b, frame)
    with b.when(
        is_set(b, parts.model[ModelField.MEMORY_LIMIT]) & is_set(b, parts.variant[VariantField.HAS_LATE_SIZES])
    ):
        free_blocks(b, frame)  # What an earlier call needed must not count against this one.
    return_if_failed(b, lay_out(b, frame, inputs))
    return_if_failed(b, bind_inputs(b, frame, inputs))
    return_if_failed(b, bind_arena(b, frame, options))
    return_if_failed(b, check_apart(b, frame, inputs, outputs))
    return_if_failed(b, bind_outputs(b, frame, outputs))
    return_if_failed(b, _run_on_state(b, frame, option(b, options, RunOptionField.STEP_NANOSECONDS)))
    return deliver_outputs(b, frame, outputs)


@GeneratedFunction
def _run_on_state(b: Builder, frame: Pointer, step_nanoseconds: Pointer) -> Value:
    """Run the steps on the model's state, for which calls take turns, or on a copy of its random generator."""
    parts = FrameParts(b, frame)
    state = b.pointer(parts.model[ModelField.STATE + MappingField.START])
    mutex = parts.model + ModelField.STATE_MUTEX
    parts.call[CallField.STATE] = state.address
    is_random = is_set(b, parts.variant[VariantField.IS_RANDOM])
    with b.when(is_random):
        own = b.stack_array(DType.I64, len(GeneratorField))
        with locked(b, mutex):
            b.call("memcpy", own, state, len(GeneratorField) * WORD)
            state[GeneratorField.CALLS] += 1
        with b.when(is_zero(b, own[GeneratorField.IS_SEEDED])):
            b.call("getentropy", own + GeneratorField.SEED, WORD)
        parts.call[CallField.STATE] = own.address
    with b.when(is_random | is_zero(b, parts.variant[VariantField.STATE_BYTES])):
        b.return_early(_run_steps(b, frame, step_nanoseconds))
    with locked(b, mutex):
        status = _run_steps(b, frame, step_nanoseconds)
    return status


@GeneratedFunction
def _run_steps(b: Builder, frame: Pointer, step_nanoseconds: Pointer) -> Value:
    """Have the launcher run every step, and time each if `step_nanoseconds` is not null. Returns a status."""
    parts = FrameParts(b, frame)
    call = parts.call
    steps = length_of(b, parts.variant[VariantField.STEPS])
    threads = parts.model[ModelField.THREADS]
    return_if(b, is_zero(b, steps), ExportStatus.OK)
    call[CallField.TABLE] = parts.table.address
    call[CallField.END] = steps
    call[CallField.THREADS] = threads
    call[CallField.POOL] = start_workers(b, threads)
    call[CallField.TAPE] = items_of(b, parts.variant[VariantField.TAPE]).address
    call[CallField.TAPE_POSITION] = parts.variant[VariantField.FIRST_SECTION_END]
    call[CallField.WEIGHTS] = parts.model[ModelField.WEIGHTS + MappingField.START]
    call[CallField.TRACE] = 0
    is_timed = is_set(b, step_nanoseconds)
    with b.when(is_timed):
        b.call("memset", step_nanoseconds, 0, steps * WORD)
        call[CallField.TRACE_STRIDE] = steps * (len(Timestamp) * WORD)
        call[CallField.TRACE] = b.call("calloc", threads, call[CallField.TRACE_STRIDE])
        with b.when(is_zero(b, call[CallField.TRACE])):
            fail_for_memory(b, threads * call[CallField.TRACE_STRIDE])

    status = b.variable(ExportStatus.OK)
    call[CallField.FIRST] = 0
    with b.forever() as break_if:
        stopped = b.call(RUN, call)
        with b.when(is_timed):
            _collect_times(b, b.pointer(call[CallField.TRACE]), steps, step_nanoseconds)
        with b.when(is_set(b, call[CallField.FAULT])):
            status.value = handle_fault(b, frame, stopped)
        break_if(is_set(b, status.value) | (stopped >= steps))
        call[CallField.FIRST] = stopped
    b.call("free", call[CallField.TRACE])
    return status.value


def _collect_times(b: Builder, trace: Pointer, steps: Value, step_nanoseconds: Pointer) -> None:
    """Add each step's time to its total, if it has run since the launcher last returned, as it does in a loop."""
    with b.loop(steps) as step:
        timestamps = trace + step * len(Timestamp)
        with b.when(is_set(b, timestamps[Timestamp.JOINED])):
            step_nanoseconds[step] += timestamps[Timestamp.JOINED] - timestamps[Timestamp.START]
            timestamps[Timestamp.JOINED] = 0
