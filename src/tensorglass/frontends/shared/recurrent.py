"""Lowers one LSTM, GRU or plain recurrent layer. Each frontend first brings its weights into the layout given here."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.ir.graph import Node
from tensorglass.ir.recurrence import Cell, Recurrence


@dataclass(frozen=True, kw_only=True)
class RecurrentWeights:
    """The float32 weights of one direction of one layer, with the gates in the order that the `Cell` takes them."""

    input: Node  # [gates * features, input features]
    hidden: Node  # [gates * features, features]
    input_bias: Node | None  # [gates * features]
    hidden_bias: Node | None  # [gates * features]


def run_direction(
    g: SizedBuilder, cell: Cell, x: Node, weights: RecurrentWeights, initial: Sequence[Node], *, reverse: bool
) -> tuple[Node, Node]:
    """Run one direction of a recurrent layer over `x[time, batch, input features]`.

    `initial` has a `[1, batch, features]` tensor for each of the cell's states. Returns the hidden state at each time,
    as `[time, batch, features]`, and the states after the last step, side by side, for `stack_final_states`.
    """
    time = x.shape[0]
    _, batch, features = initial[0].shape

    def in_step_order(sequence: Node) -> Node:
        return g.slice(sequence, 0, time - 1, time, -1) if reverse else sequence

    # One matmul projects the inputs of all the steps, which leaves only the hidden state's matmul in the loop.
    added = [weights.input_bias] if weights.input_bias else []
    projected = multiply_matrices(g, in_step_order(x), g.move_axis(weights.input, 0, 1), *added)
    hidden_bias = weights.hidden_bias or g.full(projected.shape[-1:], 0, x.dtype)
    start = g.concat([g.reshape(state, (batch, features)) for state in initial], 1)
    states = g.add(Recurrence(cell), projected, g.move_axis(weights.hidden, 0, 1), hidden_bias, start)
    outputs = in_step_order(g.slice(states, 2, 0, features))
    return outputs, g.slice(states, 0, time - 1, 1)


def stack_final_states(g: SizedBuilder, cell: Cell, finals: Sequence[Node]) -> list[Node]:
    """Regroup the final states of several `run_direction` calls as a `[calls, batch, features]` tensor per state."""
    features = finals[0].shape[2] // cell.states
    return [g.concat([g.slice(final, 2, n * features, features) for final in finals], 0) for n in range(cell.states)]
