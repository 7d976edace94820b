"""The operator for recurrent layers, and the formulas of its LSTM, GRU and plain RNN cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorglass.ir.operators import Operator
from tensorglass.ir.pointwise import RELU, SIGMOID, Math, Number
from tensorglass.ir.types import DType, TensorType

Numbers = Sequence[Number]


@dataclass(frozen=True)
class Cell:
    """A kind of recurrent cell, such as an LSTM: how many gates and states it has, and the formula for one time step.

    `step(m, x, h, states)` returns the next states. For each gate, `x` has the projection of the input and `h` that of
    the hidden state. The hidden state is the first of `states`.
    """

    name: str
    gates: int = field(repr=False)
    states: int = field(repr=False)
    step: Callable[[Math, Numbers, Numbers, Numbers], Numbers] = field(repr=False, compare=False)


def _lstm(m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
    input_gate, forget_gate, output_gate = (SIGMOID.scalar(m, x[n] + h[n]) for n in (0, 1, 3))
    cell_state = forget_gate * states[1] + input_gate * m.function("tanh", x[2] + h[2])
    return output_gate * m.function("tanh", cell_state), cell_state


def _gru(m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
    reset_gate, update_gate = (SIGMOID.scalar(m, x[n] + h[n]) for n in (0, 1))
    candidate = m.function("tanh", x[2] + reset_gate * h[2])
    return [(states[0] - candidate) * update_gate + candidate]


CELLS = {
    cell.name: cell
    for cell in (
        Cell("lstm", gates=4, states=2, step=_lstm),
        Cell("gru", gates=3, states=1, step=_gru),
        Cell("rnn_tanh", gates=1, states=1, step=lambda m, x, h, _: [m.function("tanh", x[0] + h[0])]),
        Cell("rnn_relu", gates=1, states=1, step=lambda m, x, h, _: [RELU.scalar(m, x[0] + h[0])]),
    )
}


@dataclass(frozen=True)
class Recurrence(Operator):
    """Runs a recurrent cell over every time step of a sequence, and returns the states after each step.

    With F hidden features, the operands are the inputs' projections `[time, batch, gate * F]`, the hidden state's
    weights `[F, gate * F]` and bias `[gate * F]`, and the initial states `[batch, state * F]`. The result is
    `[time, batch, state * F]`. The weights may be packed, as for `PackedMatMul`.
    """

    cell: Cell

    def infer(self, *operands: TensorType) -> TensorType:
        inputs, weights, bias, initial = operands
        self.require(all(x.dtype is DType.F32 for x in operands) and inputs.rank == 3, "float32", operands)
        time, batch, gates = inputs.shape
        features = weights.shape[-2]
        self.require(bias.shape == (gates,) == (self.cell.gates * features,), "a value for each gate", operands)
        self.require(initial.shape == (batch, self.cell.states * features), "a value for each state", operands)
        return TensorType((time, *initial.shape), inputs.dtype)
