"""Lowers ONNX's LSTM, GRU and RNN."""

import functools
import math
from collections.abc import Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators.activations import read_activations
from tensorglass.frontends.onnx.operators.checks import choose, require_shape
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.values import MAX_ELEMENTS
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.recurrent import RecurrentWeights, project_inputs, run_direction, stack_final_states
from tensorglass.ir.activations import Activation
from tensorglass.ir.graph import Node
from tensorglass.ir.recurrence import CELLS, AnyCell, CustomGru, CustomLstm, CustomRnn, ResetFirstGru
from tensorglass.ir.types import DType

_DEFAULT_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# The position in ONNX's weights of each of our gates.
_GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}


def _plain(*names: str) -> tuple[Activation, ...]:
    return tuple(map(Activation, names))


# The cells that PyTorch has too, which need no clamping.
_USUAL_CELLS: dict[AnyCell, AnyCell] = {
    CustomLstm(_plain("sigmoid", "tanh", "tanh"), math.inf, is_coupled=False, has_peepholes=False): CELLS["lstm"],
    CustomGru(_plain("sigmoid", "tanh"), math.inf): CELLS["gru"],
    CustomRnn(_plain("tanh"), math.inf): CELLS["rnn_tanh"],
    CustomRnn(_plain("relu"), math.inf): CELLS["rnn_relu"],
}


def recurrent(
    kind: str,
    g: OnnxLowering,
    x: Node,
    w_input: Node,
    w_hidden: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_hidden: Node | None = None,
    initial_cell: Node | None = None,
    peepholes: Node | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = math.inf,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Node]:
    """Lower the recurrent operator named `kind` to its output sequence and its final states.

    `layout` is the position of the direction axis in the states: 1 if the batch comes first, and otherwise 0.
    """
    if x.dtype is not DType.F32:
        raise Unsupported(f"there is no recurrent kernel for {x.dtype}")
    if clip <= 0:
        raise ValueError(f"its clip is {clip}, which is not positive")
    reversals = choose("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    directions = len(reversals)
    x = g.move_axis(x, 0, 1) if layout else x
    time, batch, _ = x.shape
    features = w_hidden.shape[-1]
    g.require_valid(time - 1, "the sequence is empty")
    lengths = lengths and _unequal_lengths(g, lengths, x)
    gate_order = _GATE_ORDERS[kind]
    rows = len(gate_order) * features
    bias = bias or g.full((directions, 2 * rows), 0, x.dtype)
    state_shape = (batch, directions, features) if layout else (directions, batch, features)
    require_shape(g, "W", w_input, (directions, rows, x.shape[2]))
    require_shape(g, "R", w_hidden, (directions, rows, features))
    require_shape(g, "B", bias, (directions, 2 * rows))
    require_shape(g, "initial_h", initial_hidden, state_shape)
    require_shape(g, "initial_c", initial_cell, state_shape)
    require_shape(g, "P", peepholes, (directions, 3 * features))

    def find_cell(chosen: tuple[Activation, ...]) -> AnyCell:
        cell: AnyCell = CustomRnn(chosen, clip)
        if kind == "LSTM":
            cell = CustomLstm(chosen, clip, is_coupled=bool(input_forget), has_peepholes=peepholes is not None)
        elif kind == "GRU":
            cell = CustomGru(chosen, clip) if linear_before_reset else ResetFirstGru(chosen, clip)
        return _USUAL_CELLS.get(cell, cell)

    def of_direction(values: Node, run: int) -> Node:
        return g.reshape(g.slice(values, 0, run, 1), values.shape[1:])

    def initial_states(cell: AnyCell, run: int) -> list[Node]:
        shape = (1, batch, features)
        zeros = g.full(shape, 0, x.dtype)
        given = (initial_hidden, initial_cell)
        states = [g.reshape(g.slice(state, layout, run, 1), shape) if state else zeros for state in given]
        if peepholes:
            own = g.slice(peepholes, 0, run, 1)
            states += [g.broadcast(g.slice(own, 1, n * features, features), shape) for n in range(3)]
        return [*states, zeros, zeros][: cell.states]

    cells = [*map(find_cell, _split_activations(kind, activations, activation_alpha, activation_beta, directions))]
    # One matmul serves both directions, so that the weight is packed whole, and the engine holds no other copy of it.
    input_bias = g.reshape(g.slice(bias, 1, 0, rows), (directions * rows,))
    projected = project_inputs(g, x, g.reshape(w_input, (directions * rows, x.shape[2])), input_bias)
    outputs = []
    finals = []
    for run, (cell, reverse) in enumerate(zip(cells, reversals, strict=True)):
        weights = RecurrentWeights(
            hidden=of_direction(w_hidden, run),
            hidden_bias=of_direction(g.slice(bias, 1, rows, rows), run),
            gate_order=gate_order,
        )
        own = g.slice(projected, 2, run * rows, rows)
        start = initial_states(cell, run)
        output, final = run_direction(g, cell, own, weights, start, reverse=reverse, lengths=lengths)
        outputs.append(g.reshape(output, (time, 1, batch, features)))
        finals.append(final)
    final_states = stack_final_states(g, cells[0], finals)[: 2 if kind == "LSTM" else 1]
    sequence = g.move_axis(g.concat(outputs, 1), 2, 0 if layout else 2)
    return [sequence, *(g.move_axis(state, 0, layout) for state in final_states)]


def _unequal_lengths(g: OnnxLowering, lengths: Node, x: Node) -> Node | None:
    """Convert `lengths` to an int64 for each sequence of `x`, or to None if they are evidently all its whole length."""
    time, batch, _ = x.shape
    g.require_equal(lengths.type.count, batch)
    is_known = isinstance(batch, int) and batch <= MAX_ELEMENTS and not g.depends_on_input(lengths)
    if is_known and set(g.sizes(lengths)) == {time}:
        return None
    return g.reshape(g.cast(lengths, DType.I64), (batch,))


def _split_activations(
    kind: str, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], directions: int
) -> list[tuple[Activation, ...]]:
    """Give each direction its activations, which ONNX lists one direction after the other."""
    count = len(_DEFAULT_ACTIVATIONS[kind])
    listed = read_activations(names or _DEFAULT_ACTIVATIONS[kind] * directions, alphas, betas)
    if len(listed) < count * directions:
        raise ValueError(f"it has {len(listed)} activations, and needs {count * directions}")
    return [tuple(listed[run * count : (run + 1) * count]) for run in range(directions)]


for _kind in _GATE_ORDERS:
    lowers(_kind, widened=True)(functools.partial(recurrent, _kind))
