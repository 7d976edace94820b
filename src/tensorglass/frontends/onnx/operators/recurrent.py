"""Lowers ONNX's LSTM, GRU and RNN, in the forms that the recurrence kernel computes."""

import functools
from dataclasses import dataclass

from tensorglass.frontends.onnx.lowering import OnnxLowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.recurrent import RecurrentWeights, run_direction, stack_final_states
from tensorglass.ir.graph import Node
from tensorglass.ir.recurrence import CELLS, Cell
from tensorglass.ir.types import DType


@dataclass(frozen=True)
class _OnnxCell:
    """One of our cells, with the activations that select it in ONNX and the position there of each of its gates."""

    cell: Cell
    activations: list[str]
    gate_order: tuple[int, ...]


# Each operator's first entry has its default activations.
_CELLS = {
    "LSTM": [_OnnxCell(CELLS["lstm"], ["sigmoid", "tanh", "tanh"], (0, 2, 3, 1))],
    "GRU": [_OnnxCell(CELLS["gru"], ["sigmoid", "tanh"], (1, 0, 2))],
    "RNN": [_OnnxCell(CELLS["rnn_tanh"], ["tanh"], (0,)), _OnnxCell(CELLS["rnn_relu"], ["relu"], (0,))],
}


def recurrent(
    kind: str,
    g: OnnxLowering,
    x: Node,
    w_input: Node,
    w_hidden: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    *initial: Node | None,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: list[str] | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Node]:
    """Lower the recurrent operator named `kind` to its output sequence and its final states.

    `layout` is the position of the direction axis in the states: 1 if the batch comes first, and otherwise 0.
    """
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    found = _find_cell(kind, activations, len(reversals))
    has_peepholes = len(initial) > 2
    if found is None or input_forget or has_peepholes or x.dtype is not DType.F32:
        raise Unsupported("its kernel takes only float32, the usual activations and no peepholes")
    if kind == "GRU" and not linear_before_reset:
        raise Unsupported("its kernel needs linear_before_reset=1")
    x = g.move_axis(x, 0, 1) if layout else x
    time, batch, _ = x.shape
    features = w_hidden.shape[-1]
    cell = found.cell
    g.require_valid(time - 1, "the sequence is empty")
    if lengths is not None and (g.depends_on_input(lengths) or set(g.sizes(lengths)) != {time}):
        raise Unsupported("its kernel takes only sequences of one length")

    def reorder_gates(values: Node, run: int, first_gate: int = 0) -> Node:
        """Take the rows of direction `run` from `values`, with the gates in our order."""
        rows = g.reshape(g.slice(values, 0, run, 1), values.shape[1:])
        return g.concat([g.slice(rows, 0, (first_gate + n) * features, features) for n in found.gate_order], 0)

    def initial_state(given: Node | None) -> Node:
        return g.move_axis(given, 0, layout) if given else g.full((len(reversals), batch, features), 0, x.dtype)

    bias = bias or g.full((len(reversals), 2 * cell.gates * features), 0, x.dtype)
    initial_states = [initial_state(given) for given in [*initial, None, None][: cell.states]]
    outputs = []
    finals = []
    for run, reverse in enumerate(reversals):
        weights = RecurrentWeights(
            input=reorder_gates(w_input, run),
            input_bias=reorder_gates(bias, run),
            hidden=reorder_gates(w_hidden, run),
            hidden_bias=reorder_gates(bias, run, first_gate=cell.gates),
        )
        start = [g.reshape(g.slice(state, 0, run, 1), (1, batch, features)) for state in initial_states]
        output, final = run_direction(g, cell, x, weights, start, reverse=reverse)
        outputs.append(g.reshape(output, (time, 1, batch, features)))
        finals.append(final)
    final_states = stack_final_states(g, cell, finals)
    sequence = g.move_axis(g.concat(outputs, 1), 2, 0 if layout else 2)
    return [sequence, *(g.move_axis(state, 0, layout) for state in final_states)]


def _find_cell(kind: str, activations: list[str] | None, directions: int) -> _OnnxCell | None:
    """Find the cell that has these activations, which ONNX lists once for each direction."""
    if not activations:
        return _CELLS[kind][0]
    wanted = [name.lower() for name in activations]
    return next((entry for entry in _CELLS[kind] if entry.activations * directions == wanted), None)


for _kind in _CELLS:
    lowers(_kind, widened=True)(functools.partial(recurrent, _kind))
