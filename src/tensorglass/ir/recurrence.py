"""The operator for recurrent layers, and the formulas of its LSTM, GRU and plain RNN cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.activations import Activation, clamped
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
    # How many steps one element of the sequence takes.
    steps_per_input: ClassVar[int] = 1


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
class _CustomCell:
    """The base class of the cells that ONNX's attributes describe. They are used as a `Cell` is, with its gate order.

    `clip` bounds the magnitude of each gate before its activation, and may be infinite.
    """

    activations: tuple[Activation, ...]
    clip: float
    steps_per_input: ClassVar[int] = 1

    def _gate(self, m: Math, activation: int, total: Number) -> Number:
        return self.activations[activation].scalar(m, clamped(m, total, -self.clip, self.clip))


@dataclass(frozen=True)
class CustomRnn(_CustomCell):
    """A plain recurrent cell."""

    gates: ClassVar[int] = 1
    states: ClassVar[int] = 1

    def step(self, m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
        return [self._gate(m, 0, x[0] + h[0])]


@dataclass(frozen=True)
class CustomLstm(_CustomCell):
    """An LSTM cell. If `is_coupled`, it forgets as much as its input gate lets in.

    The peephole weights of the input, output and forget gates are three more states, which no step changes.
    """

    is_coupled: bool
    has_peepholes: bool
    gates: ClassVar[int] = 4

    @property
    def states(self) -> int:
        return 5 if self.has_peepholes else 2

    def step(self, m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
        _, cell_state, *peepholes = states

        def gate(n: int, peephole: int, seen: Number) -> Number:
            return self._gate(m, 0, x[n] + h[n] + peepholes[peephole] * seen if peepholes else x[n] + h[n])

        input_gate = gate(0, 0, cell_state)
        forget_gate = 1 - input_gate if self.is_coupled else gate(1, 2, cell_state)
        cell_state = forget_gate * cell_state + input_gate * self._gate(m, 1, x[2] + h[2])
        return [gate(3, 1, cell_state) * self.activations[2].scalar(m, cell_state), cell_state, *peepholes]


@dataclass(frozen=True)
class CustomGru(_CustomCell):
    """A GRU cell that applies its reset gate after the hidden state's matmul, as PyTorch's does."""

    gates: ClassVar[int] = 3
    states: ClassVar[int] = 1

    def step(self, m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
        reset_gate, update_gate = (self._gate(m, 0, x[n] + h[n]) for n in (0, 1))
        candidate = self._gate(m, 1, x[2] + reset_gate * h[2])
        return [(states[0] - candidate) * update_gate + candidate]


@dataclass(frozen=True)
class ResetFirstGru(_CustomCell):
    """A GRU cell that applies its reset gate before the hidden state's matmul, and so needs two matmuls in turn.

    Each input takes two steps. The first computes the gates, and leaves the reset hidden state as the next matmul's
    operand. The second computes the new hidden state. The states are that operand, then the hidden state and the update
    gate as the first step saw them, and a flag that is 1 before a second step. Nothing depends on `h` for the
    candidate in a first step, or for the gates in a second, so a kernel need not compute those.
    """

    gates: ClassVar[int] = 3
    states: ClassVar[int] = 4
    steps_per_input: ClassVar[int] = 2

    def step(self, m: Math, x: Numbers, h: Numbers, states: Numbers) -> Numbers:
        operand, saved_hidden, saved_update_gate, is_second = states
        reset_gate, update_gate = (self._gate(m, 0, x[n] + h[n]) for n in (0, 1))
        candidate = self._gate(m, 1, x[2] + h[2])
        hidden = (saved_hidden - candidate) * saved_update_gate + candidate
        return [m.where(is_second > 0, hidden, reset_gate * operand), operand, update_gate, 1 - is_second]


AnyCell = Cell | CustomRnn | CustomLstm | CustomGru | ResetFirstGru


@dataclass(frozen=True)
class Recurrence(Operator):
    """Runs a recurrent cell over every time step of a sequence, and returns the states after each step.

    With F hidden features, the operands are the inputs' projections `[time, batch, gate * F]`, the hidden state's
    weights `[F, gate * F]` and bias `[gate * F]`, and the initial states `[batch, state * F]`. The result is
    `[time, batch, state * F]`. The weights may be packed, as for `PackedMatMul`, and may then be 16-bit floats or
    bytes. Bytes bring two more operands: the scale and the zero point of each column of the panels.

    `gate_order` says where each of the cell's gates is in the operands. If it is empty, they are in the cell's order.
    """

    cell: AnyCell
    gate_order: tuple[int, ...] = ()

    def infer(self, *operands: TensorType) -> TensorType:
        inputs, weights, bias, initial, *decoding = operands
        floats = (inputs, bias, initial, *decoding)
        self.require(all(x.dtype is DType.F32 for x in floats) and inputs.rank == 3, "float32", operands)
        self.require(len(decoding) == (0 if weights.dtype.is_float else 2), "scales for integer weights", operands)
        self.require(sorted(self.gate_order) in ([], [*range(self.cell.gates)]), "each gate once", operands)
        time, batch, gates = inputs.shape
        features = weights.shape[-2]
        self.require(bias.shape == (gates,) == (self.cell.gates * features,), "a value for each gate", operands)
        self.require(initial.shape == (batch, self.cell.states * features), "a value for each state", operands)
        return TensorType((time, *initial.shape), inputs.dtype)
