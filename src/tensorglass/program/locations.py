"""Finds where a program keeps each of the model's weights and each piece of its state."""

from tensorglass.program.program import Placement, Program, Storage
from tensorglass.weights.store import TensorLocation, TensorLocations


def weight_locations(program: Program) -> TensorLocations:
    def locate(at: Placement, quantized: bool = False, scale: Placement | None = None) -> TensorLocation:
        buffer = program.buffers[at.buffer]
        return TensorLocation(buffer.offset, buffer.type, at.view, quantized, locate(scale) if scale else None)

    quantized = program.quantized
    return {name: locate(at, name in quantized, quantized.get(name)) for name, at in program.weights.items()}


def state_locations(program: Program) -> TensorLocations:
    return {x.name: TensorLocation(x.offset, x.type) for x in program.buffers if x.storage is Storage.STATE}
