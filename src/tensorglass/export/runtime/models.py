"""Generates the functions that open, describe and close a model."""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import constant_text
from tensorglass.export.interface import VERSION, ExportStatus, OpenOptionField
from tensorglass.export.runtime.cores import available_cores
from tensorglass.export.runtime.features import choose_variant
from tensorglass.export.runtime.frames import free_frames
from tensorglass.export.runtime.functions import (
    GeneratedFunction,
    is_set,
    is_zero,
    items_of,
    length_of,
    option,
    return_if,
    return_if_failed,
)
from tensorglass.export.runtime.mappings import fail_for_memory, map_zeros, unmap
from tensorglass.export.runtime.messages import fail
from tensorglass.export.runtime.pool import join_pool, leave_pool, start_workers
from tensorglass.export.runtime.records import MappingField, ModelField, VariantField
from tensorglass.export.runtime.weights import map_weights
from tensorglass.program.abi import MAX_THREADS, WORD


@GeneratedFunction
def version(b: Builder) -> int:
    return VERSION


@GeneratedFunction
def open_model(b: Builder, path: Value, options: Pointer, result: Pointer) -> Value:
    with b.when(is_zero(b, result)):
        fail(b, ExportStatus.BAD_CALL, "Opening a model takes a place for its handle, not NULL.")
    result[0] = 0
    with b.when(is_zero(b, path)):
        fail(b, ExportStatus.BAD_CALL, "Opening a model takes the path of its weights, not NULL.")
    model = b.pointer(b.call("calloc", ModelField.WORDS, WORD))
    with b.when(is_zero(b, model)):
        fail_for_memory(b, b.constant(ModelField.WORDS * WORD))
    status = _set_up(b, model, path, options)
    with b.if_else(is_zero(b, status)) as (succeeded, failed):
        with succeeded:
            result[0] = model.address
        with failed:
            close_model(b, model)
    return status


@GeneratedFunction
def _set_up(b: Builder, model: Pointer, path: Value, options: Pointer) -> None:
    """Fill in a model's record, as far as that succeeds. Returns a status."""
    threads = option(b, options, OpenOptionField.THREADS)
    with b.when((threads < 0) | (threads > MAX_THREADS)):
        message = f"threads should be from 1 to {MAX_THREADS}, or 0 for the cores available, not {{number}}."
        fail(b, ExportStatus.BAD_CALL, message, threads)
    memory_limit = option(b, options, OpenOptionField.MEMORY_LIMIT)
    with b.when(memory_limit < 0):
        fail(b, ExportStatus.BAD_CALL, "memory_limit should be positive, or 0 for none, not {number}.", memory_limit)
    model[ModelField.MEMORY_LIMIT] = memory_limit
    model[ModelField.THREADS] = threads
    with b.when(is_zero(b, threads)):
        model[ModelField.THREADS] = available_cores(b)

    return_if_failed(b, choose_variant(b, model))
    weights = model + ModelField.WEIGHTS
    return_if_failed(b, map_weights(b, weights, path, option(b, options, OpenOptionField.VERIFY)))

    variant = b.pointer(model[ModelField.VARIANT])
    state = model + ModelField.STATE
    return_if_failed(b, map_zeros(b, state, variant[VariantField.STATE_BYTES]))
    saved_state = weights[MappingField.START] + variant[VariantField.STATE_OFFSET]
    b.call("memcpy", state[MappingField.START], saved_state, state[MappingField.BYTES])

    return_if_failed(b, join_pool(b))
    model[ModelField.USES_POOL] = 1
    # Started here, the workers inherit the CPUs that were counted, and not those of a caller that is bound to one.
    start_workers(b, model[ModelField.THREADS])


@GeneratedFunction
def close_model(b: Builder, model: Pointer) -> None:
    return_if(b, is_zero(b, model))
    with b.when(is_set(b, model[ModelField.USES_POOL])):
        leave_pool(b)
    free_frames(b, model)
    unmap(b, model + ModelField.STATE)
    unmap(b, model + ModelField.WEIGHTS)
    b.call("free", model)


@GeneratedFunction
def target_of(b: Builder, model: Pointer) -> Value:
    return_if(b, is_zero(b, model), constant_text(b, ""))
    return b.pointer(model[ModelField.VARIANT])[VariantField.TARGET]


@GeneratedFunction
def threads_of(b: Builder, model: Pointer) -> Value:
    return_if(b, is_zero(b, model))
    return model[ModelField.THREADS]


def accessors(field: VariantField) -> tuple[GeneratedFunction, GeneratedFunction]:
    """Make the functions that count the records in one of a variant's lists, and give one or null."""

    def count(b: Builder, model: Pointer) -> Value:
        return_if(b, is_zero(b, model))
        return length_of(b, b.pointer(model[ModelField.VARIANT])[field])

    counter = GeneratedFunction(count, f"count_{field.name.lower()}")

    def item(b: Builder, model: Pointer, position: Value) -> Value:
        return_if(b, (position < 0) | (position >= counter(b, model)))
        return items_of(b, b.pointer(model[ModelField.VARIANT])[field])[position]

    return counter, GeneratedFunction(item, f"one_of_{field.name.lower()}")
