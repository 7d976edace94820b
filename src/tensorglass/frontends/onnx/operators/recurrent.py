"""LSTM, GRU and plain recurrent layers, in the forms that the recurrence kernel computes."""

import functools

from tensorglass.frontends.onnx.lowering import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.ir.graph import Node
from tensorglass.ir.recurrence import CELLS, Recurrence
from tensorglass.ir.types import DType

# By operator and activations: our cell, and for each of its gates the place of ONNX's.
_CELLS = {
    ("LSTM", "sigmoid", "tanh", "tanh"): ("lstm", (0, 2, 3, 1)),
    ("GRU", "sigmoid", "tanh"): ("gru", (1, 0, 2)),
    ("RNN", "tanh"): ("rnn_tanh", (0,)),
    ("RNN", "relu"): ("rnn_relu", (0,)),
}


def recurrent(
    kind: str,
    g: Lowering,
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
    runs = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    usual = next(key for key in _CELLS if key[0] == kind)
    keys = (
        key
        for key in _CELLS
        if key[0] == kind and [*key[1:]] * len(runs) == [name.lower() for name in activations or ()]
    )
    key = next(keys, None) if activations else usual
    if key is None or input_forget or len(initial) > 2 or x.dtype is not DType.F32:
        raise Unsupported("its kernel takes only float32, the usual activations and no peepholes")
    if kind == "GRU" and not linear_before_reset:
        raise Unsupported("its kernel needs linear_before_reset=1")
    x = g.move_axis(x, 0, 1) if layout else x
    (time, batch, _), features, cell = x.shape, w_hidden.shape[-1], CELLS[_CELLS[key][0]]
    g.demand(time - 1, "the sequence is empty")
    if lengths is not None and (g.varies(lengths) or set(g.sizes(lengths)) != {time}):
        raise Unsupported("its kernel takes only sequences of one length")

    def gates(values: Node, run: int, first: int = 0) -> Node:
        own = g.reshape(g.slice(values, 0, run, 1), values.shape[1:])
        return g.concat([g.slice(own, 0, (first + n) * features, features) for n in _CELLS[key][1]], 0)

    def in_order(values: Node, backwards: bool) -> Node:
        return g.slice(values, 0, time - 1, time, -1) if backwards else values

    bias = bias or g.full((len(runs), 2 * cell.gates * features), 0, x.dtype)
    given = [*initial, None, None][: cell.states]
    starts = [g.move_axis(s, 0, layout) if s else g.full((len(runs), batch, features), 0, x.dtype) for s in given]
    outputs, finals = [], []
    for run, backwards in enumerate(runs):
        inputs = multiply_matrices(g, in_order(x, backwards), g.move_axis(gates(w_input, run), 0, 1), gates(bias, run))
        start = g.concat([g.reshape(g.slice(s, 0, run, 1), (batch, features)) for s in starts], 1)
        weights = g.move_axis(gates(w_hidden, run), 0, 1)
        states = g.add(Recurrence(cell), inputs, weights, gates(bias, run, cell.gates), start)
        outputs.append(g.reshape(in_order(g.slice(states, 2, 0, features), backwards), (time, 1, batch, features)))
        finals.append(g.slice(states, 0, time - 1, 1))
    last = [g.concat([g.slice(final, 2, n * features, features) for final in finals], 0) for n in range(cell.states)]
    return [g.move_axis(g.concat(outputs, 1), 2, 0 if layout else 2), *(g.move_axis(s, 0, layout) for s in last)]


for _kind in ("LSTM", "GRU", "RNN"):
    lowers(_kind, widened=True)(functools.partial(recurrent, _kind))
