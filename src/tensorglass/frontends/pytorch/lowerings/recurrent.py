"""LSTM, GRU and plain recurrent layers."""

import functools

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.recurrent import RecurrentWeights, project_inputs, run_direction, stack_final_states
from tensorglass.ir.graph import Node
from tensorglass.ir.recurrence import CELLS, Cell
from tensorglass.ir.types import DType


def recurrent(
    cell: Cell,
    g: Lowering,
    x: Node,
    initial: Node | list[Node],
    parameters: list[Node],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node] | None:
    """Lower a stack of recurrent layers to its output sequence and its final states.

    `parameters` and the first axis of `initial` both go layer by layer, and within a layer direction by direction.
    """
    if training and dropout and layers > 1:
        raise Unsupported("it draws random numbers; call .eval() on the model to turn its dropout off")
    initial_states = initial if isinstance(initial, list) else [initial]
    per_direction = 4 if has_biases else 2
    x = g.operand(x)
    if x.dtype is not DType.F32 or len(parameters) != initial_states[0].shape[0] * per_direction:
        return None  # Other types, and an LSTM with projections, are decomposed step by step.
    x = g.move_axis(x, 0, 1) if batch_first else x
    g.require(x.shape[0] - 1, "a sequence is empty")
    finals: list[Node] = []
    for _ in range(layers):
        outputs = []
        for reverse in (False, True) if bidirectional else (False,):
            run = len(finals)
            # PyTorch's layout and gate order are already ours.
            w_input, w_hidden, *biases = map(g.operand, parameters[run * per_direction : (run + 1) * per_direction])
            input_bias, hidden_bias = biases or (None, None)
            weights = RecurrentWeights(hidden=w_hidden, hidden_bias=hidden_bias)
            start = [g.slice(g.operand(state), 0, run, 1) for state in initial_states]
            # `operand` rounds the previous layer's output to the model's type, as eager does.
            projected = project_inputs(g, g.operand(x), w_input, input_bias)
            output, final = run_direction(g, cell, projected, weights, start, reverse=reverse)
            outputs.append(output)
            finals.append(final)
        x = g.concat(outputs, 2)
    final_states = stack_final_states(g, cell, finals)
    return [g.move_axis(x, 0, 1) if batch_first else x, *final_states]


for _name, _cell in CELLS.items():
    lowers(f"{_name}.input")(functools.partial(recurrent, _cell))
