"""Describes the flat tensors that an engine takes and gives, for programs that call it by name."""

from collections.abc import Iterable

from tensorglass.engine.core import EngineCore, TensorInfo
from tensorglass.ir.sizes import Size


def describe_inputs(core: EngineCore) -> list[TensorInfo]:
    if core.declared_inputs is not None:
        return list(core.declared_inputs)
    names = core.parameters.paths()
    if not core.specializations.is_compiled:
        return [TensorInfo(name) for name in names]
    arguments = core.specializations.current.runner.signature.arguments
    return [
        TensorInfo(name, x.dtype.label if x.dtype else x.foreign_dtype, _dimensions(x.shape or ()))
        for name, x in zip(names, arguments, strict=True)
    ]


def describe_outputs(core: EngineCore) -> list[TensorInfo]:
    names = core.output_names()
    if not core.specializations.is_compiled:
        return [TensorInfo(name) for name in names]
    instance = core.specializations.current
    program = instance.program
    described = []
    for name, number, order in zip(names, program.outputs, instance.runner.signature.output_orders, strict=True):
        stored = program.buffers[number].type
        # A buffer has its axes in memory order.
        shape = [stored.shape[order.index(axis)] for axis in range(len(order))]
        described.append(TensorInfo(name, stored.dtype.label, _dimensions(shape)))
    return described


def _dimensions(shape: Iterable[Size]) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)
