"""Where each of the model's own tensors lies in a block of weights or of state."""

from dataclasses import dataclass

from tensorglass.ir.operators import View
from tensorglass.ir.types import TensorType
from tensorglass.program.program import Placement, Program, Storage


@dataclass(frozen=True)
class Home:
    """The tensor is a view of a buffer at `offset`. If `rounded`, that stands for float32, times any `scale`."""

    offset: int
    type: TensorType
    view: View | None = None
    rounded: bool = False
    scale: "Home | None" = None


Homes = dict[str, Home]


def weight_homes(program: Program) -> Homes:
    def home(at: Placement, rounded: bool = False, scale: Placement | None = None) -> Home:
        buffer = program.buffers[at.buffer]
        return Home(buffer.offset, buffer.type, at.view, rounded, home(scale) if scale else None)

    return {name: home(at, name in program.rounded, program.rounded.get(name)) for name, at in program.weights.items()}


def state_homes(program: Program) -> Homes:
    return {x.name: Home(x.offset, x.type) for x in program.buffers if x.storage is Storage.STATE}
