"""LSTM, GRU and plain recurrent layers."""

import functools

from tensorglass.frontends.pytorch.lowerings.layers import multiply_matrices
from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.pytorch.lowerings.shapes import flip
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.recurrence import CELLS, Cell, Recurrence
from tensorglass.ir.types import DType


def recurrent(
    cell: Cell,
    g: Lowering,
    x: Node,
    initial: Node | list[Node],
    weights: list[Node],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Node] | None:
    if training and dropout and layers > 1:
        raise Unsupported("it draws random numbers; call .eval() on the model to turn its dropout off")
    starts, each = initial if isinstance(initial, list) else [initial], 2 + 2 * biased
    (runs, batch, features), x = starts[0].shape, g.operand(x)
    if x.dtype is not DType.F32 or len(weights) != runs * each:
        return None  # Other types, and an LSTM with projections, are written out step by step.
    x = g.move_axis(x, 0, 1) if batch_first else x
    g.require(x.shape[0] - 1, "a sequence is empty")
    finals: list[Node] = []
    for _ in range(layers):
        outputs = []
        for backwards in range(1 + both_ways):
            w_input, w_hidden, *biases = map(g.operand, weights[len(finals) * each :][:each])
            gates = multiply_matrices(g, flip(g, x, [0] * backwards), g.move_axis(w_input, 0, 1), *biases[:1])
            bias = biases[1] if biased else g.full(gates.shape[-1:], 0, x.dtype)
            start = g.concat(
                [g.reshape(g.slice(g.operand(s), 0, len(finals), 1), (batch, features)) for s in starts], 1
            )
            states = g.add(Recurrence(cell), gates, g.move_axis(w_hidden, 0, 1), bias, start)
            outputs.append(flip(g, g.slice(states, 2, 0, features), [0] * backwards))
            finals.append(g.slice(states, 0, x.shape[0] - 1, 1))
        x = g.concat(outputs, 2)
    last = [g.concat([g.slice(final, 2, n * features, features) for final in finals], 0) for n in range(cell.states)]
    return [g.move_axis(x, 0, 1) if batch_first else x, *last]


for _name, _cell in CELLS.items():
    lowers(f"{_name}.input")(functools.partial(recurrent, _cell))
