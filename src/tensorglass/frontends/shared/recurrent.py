"""Lowers one LSTM, GRU or plain recurrent layer. Each frontend first brings its weights into the layout given here."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.frontends.shared.selection import take_along
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.recurrence import AnyCell, Recurrence


@dataclass(frozen=True, kw_only=True)
class RecurrentWeights:
    """The float32 weights by which one direction of one layer multiplies its hidden state."""

    hidden: Node  # [gates * features, features]
    hidden_bias: Node | None  # [gates * features]
    gate_order: tuple[int, ...] = ()  # As for `Recurrence`.


def project_inputs(g: SizedBuilder, x: Node, weight: Node, bias: Node | None) -> Node:
    """Project the inputs of all the steps in one matmul, which leaves only the hidden state's matmul in the loop."""
    return multiply_matrices(g, x, g.move_axis(weight, 0, 1), *([bias] if bias else []))


def run_direction(
    g: SizedBuilder,
    cell: AnyCell,
    projected: Node,
    weights: RecurrentWeights,
    initial: Sequence[Node],
    *,
    reverse: bool,
    lengths: Node | None = None,
) -> tuple[Node, Node]:
    """Run one direction of a recurrent layer over its inputs, `projected[time, batch, gates * features]`.

    `initial` has a `[1, batch, features]` tensor for each of the cell's states. Returns the hidden state at each time,
    as `[time, batch, features]`, and the states after the last step, side by side, for `stack_final_states`.

    With the int64 `lengths[batch]`, each sequence ends at its own length, and its hidden states are zero from there on.
    """
    time = projected.shape[0]
    _, batch, features = initial[0].shape

    def in_step_order(sequence: Node) -> Node:
        if reverse and lengths:
            return _reverse_within(g, sequence, lengths)
        return g.slice(sequence, 0, time - 1, time, -1) if reverse else sequence

    hidden_bias = weights.hidden_bias or g.full(projected.shape[-1:], 0, projected.dtype)
    start = g.concat([g.reshape(state, (batch, features)) for state in initial], 1)
    repeats = cell.steps_per_input
    shape = (repeats * time, *projected.shape[1:])
    step, *rest = identity(shape)
    by_step = g.view(in_step_order(projected), shape, (step // repeats, *rest))
    states = g.add(Recurrence(cell, weights.gate_order), by_step, g.move_axis(weights.hidden, 0, 1), hidden_bias, start)
    states = g.slice(states, 0, repeats - 1, time, repeats)
    outputs = in_step_order(g.slice(states, 2, 0, features))
    if lengths is None:
        return outputs, g.slice(states, 0, time - 1, 1)
    # The kernel goes on through a sequence's padding, which comes last in either direction and so changes nothing.
    ends = g.reshape(lengths, (1, batch, 1))
    is_real = g.apply(pw.LESS, g.positions((time, 1, 1), 0), ends)
    return g.apply(pw.Where(), is_real, outputs, 0), _last_states(g, states, ends)


def _reverse_within(g: SizedBuilder, sequences: Node, lengths: Node) -> Node:
    """Reverse each of `sequences[time, batch, feature]` up to its length, and leave its padding where it is."""
    time = g.positions((sequences.shape[0], 1, 1), 0)
    mirrored = g.apply(pw.SUBTRACT, g.reshape(lengths, (1, *lengths.shape, 1)), g.apply(pw.ADD, time, 1))
    sources = g.apply(pw.Where(), g.apply(pw.LESS, mirrored, 0), time, mirrored)
    return take_along(g, sequences, 0, g.broadcast(sources, sequences.shape))


def _last_states(g: SizedBuilder, states: Node, lengths: Node) -> Node:
    """Pick each sequence's states at its last step, or zeros if it is empty. A length out of range fails the call."""
    is_empty = g.apply(pw.EQUAL, lengths, 0)
    last = g.apply(pw.Where(), is_empty, 0, g.apply(pw.SUBTRACT, lengths, 1))
    return g.apply(pw.Where(), is_empty, 0, take_along(g, states, 0, g.broadcast(last, (1, *states.shape[1:]))))


def stack_final_states(g: SizedBuilder, cell: AnyCell, finals: Sequence[Node]) -> list[Node]:
    """Regroup the final states of several `run_direction` calls as a `[calls, batch, features]` tensor per state."""
    features = finals[0].shape[2] // cell.states
    return [g.concat([g.slice(final, 2, n * features, features) for final in finals], 0) for n in range(cell.states)]
