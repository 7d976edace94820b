"""Recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorglass.ir.operators import Operator
from tensorglass.ir.pointwise import RELU, SIGMOID, Math, Number
from tensorglass.ir.types import DType, TensorType

Numbers = Sequence[Number]


@dataclass(frozen=True)
class Cell:
    """`step(m, x, h, states)` gives the next states from the input's and the hidden state's share of each gate.

    The first state is the hidden one.
    """

    name: str
    gates: int = field(repr=False)
    states: int = field(repr=False)
    step: Callable[[Math, Numbers, Numbers, Numbers], Numbers] = field(repr=False, compare=False)


def _lstm(m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
    enter, forget, leave = (SIGMOID.scalar(m, x[n] + h[n]) for n in (0, 1, 3))
    memory = forget * states[1] + enter * m.function("tanh", x[2] + h[2])
    return leave * m.function("tanh", memory), memory


def _gru(m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
    reset, keep = (SIGMOID.scalar(m, x[n] + h[n]) for n in (0, 1))
    candidate = m.function("tanh", x[2] + reset * h[2])
    return [(states[0] - candidate) * keep + candidate]


CELLS = {
    cell.name: cell
    for cell in (
        Cell("lstm", 4, 2, _lstm),
        Cell("gru", 3, 1, _gru),
        Cell("rnn_tanh", 1, 1, lambda m, x, h, _: [m.function("tanh", x[0] + h[0])]),
        Cell("rnn_relu", 1, 1, lambda m, x, h, _: [RELU.scalar(m, x[0] + h[0])]),
    )
}


@dataclass(frozen=True)
class Recurrence(Operator):
    """`(inputs[time, batch, gate * F], weights[F, gate * F], bias[gate * F], initial[batch, state * F])`.

    The result is the states after each step. The weights may be packed, as for `PackedMatMul`.
    """

    cell: Cell

    def infer(self, *operands: TensorType) -> TensorType:
        inputs, weights, bias, initial = operands
        self.require(all(x.dtype is DType.F32 for x in operands) and inputs.rank == 3, "float32", operands)
        (time, batch, gates), features = inputs.shape, weights.shape[-2]
        self.require(bias.shape == (gates,) == (self.cell.gates * features,), "a value for each gate", operands)
        self.require(initial.shape == (batch, self.cell.states * features), "a value for each state", operands)
        return TensorType((time, *initial.shape), inputs.dtype)
