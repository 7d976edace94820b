"""Where each of the model's own tensors lies in a block of weights or of state."""

from dataclasses import dataclass

from tensorglass.ir.operators import ViewOp
from tensorglass.ir.types import TensorType
from tensorglass.program.program import Placement, Program, Storage


@dataclass(frozen=True)
class TensorLocation:
    """The tensor is a view of a buffer at `offset`. If `rounded`, that stands for float32, times any `scale`."""

    offset: int
    type: TensorType
    view: ViewOp | None = None
    quantized: bool = False
    scale: "TensorLocation | None" = None


TensorLocations = dict[str, TensorLocation]


def weight_locations(program: Program) -> TensorLocations:
    def home(at: Placement, rounded: bool = False, scale: Placement | None = None) -> TensorLocation:
        buffer = program.buffers[at.buffer]
        return TensorLocation(buffer.offset, buffer.type, at.view, rounded, home(scale) if scale else None)

    return {
        name: home(at, name in program.quantized, program.quantized.get(name)) for name, at in program.weights.items()
    }


def state_locations(program: Program) -> TensorLocations:
    return {x.name: TensorLocation(x.offset, x.type) for x in program.buffers if x.storage is Storage.STATE}
