"""Turns each recurrent layer's update of its state into a loop over the tokens.

The layer is traced with the tokens as its batch, between two operators that mark where it reads its state and where it
writes the next. In the graph, only what lies between those has to run in turn, and the projections stay batched:

    for each token:
        state = states[chunk_of[token]]
        states[chunk_of[token]], outputs[token] = the layer's own update(state, inputs[token])

A token's arithmetic is then the same however its sequence is cut into chunks, and so are its bits.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.frontends.shared.builder import SizedBuilder, Unsupported
from tensorglass.frontends.shared.control import BodyResults, build_loop
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Concat, Full, MatMul, Normalization, Operator, Reduce, ViewOp
from tensorglass.ir.sizes import Size, substitute, typical, variables
from tensorglass.ir.types import TensorType

# The operators that can be built again for one token.
_LOOPED_OPERATORS = (ViewOp, pw.Elementwise, Reduce, Concat, MatMul, Normalization)


@torch.library.custom_op("tensorglass::state_before_token", mutates_args=())
def state_before_token(initial: Tensor, chunk_of: Tensor) -> Tensor:
    """Give each token the state that the one before it left, or its chunk's `initial` one.

    PyTorch can run this only for chunks of one token.
    """
    assert len(initial) == len(chunk_of), "each chunk has one token"
    return initial[chunk_of]


@torch.library.custom_op("tensorglass::state_after_chunk", mutates_args=())
def state_after_chunk(before: Tensor, after: Tensor, last_tokens: Tensor) -> Tensor:
    """Declare that each token turns the state `before` it into that `after` it, and give each chunk's last state."""
    return after[last_tokens]


@state_before_token.register_fake
def _fake_before(initial: Tensor, chunk_of: Tensor) -> Tensor:
    return initial.new_empty(chunk_of.shape[0], *initial.shape[1:])


@state_after_chunk.register_fake
def _fake_after(before: Tensor, after: Tensor, last_tokens: Tensor) -> Tensor:
    return after.new_empty(last_tokens.shape[0], *after.shape[1:])


@dataclass(frozen=True)
class _StateBefore(Operator):
    """`state_before_token` in a graph, until `loop_over_tokens` replaces it."""

    def infer(self, *operands: TensorType) -> TensorType:
        initial, chunk_of = operands
        return replace(initial, shape=(*chunk_of.shape, *initial.shape[1:]))


@dataclass(frozen=True)
class _StateAfter(Operator):
    """`state_after_chunk` in a graph, until `loop_over_tokens` replaces it."""

    def infer(self, *operands: TensorType) -> TensorType:
        _, after, last_tokens = operands
        return replace(after, shape=(*last_tokens.shape, *after.shape[1:]))


@lowers("tensorglass::state_before_token")
def _lower_before(g: Lowering, initial: Node, chunk_of: Node) -> Node:
    return g.add(_StateBefore(), initial, chunk_of)


@lowers("tensorglass::state_after_chunk")
def _lower_after(g: Lowering, before: Node, after: Node, last_tokens: Node) -> Node:
    return g.add(_StateAfter(), before, after, last_tokens)


def loop_over_tokens(graph: Graph) -> Graph:
    """Replace each pair of marks with a loop. Raises `Unsupported` for an update that can't be put in one."""
    for number in range(sum(isinstance(node.op, _StateAfter) for node in graph.nodes)):
        end = next(node for node in graph.nodes if isinstance(node.op, _StateAfter))
        graph = _TokenLoop(graph, end, f"state {number}").build()
    return graph


class _TokenLoop:
    """Builds the loop that ends in one `_StateAfter` node."""

    def __init__(self, graph: Graph, end: Node, label: str) -> None:
        self.graph = graph
        self.end = end
        self.start, self.next_state, _ = end.inputs
        self.tokens = self.start.shape[0]
        (self.token_symbol,) = variables(self.tokens)
        self.g = SizedBuilder(has_control=True)
        self.g.label = label
        self.dependent = {self.start}  # The nodes that depend on the state.
        for node in graph.nodes:
            if not self.dependent.isdisjoint(node.inputs):
                self.dependent.add(node)
        self.body = self._find_body()
        users = graph.users()
        # The body's values that are used after the loop.
        self.outputs = [x for x in graph.nodes if x in self.body and not (self.body | {end}).issuperset(users[x])]

    def build(self) -> Graph:
        """Give the graph that has this loop. It starts as soon as its operands are there."""
        graph = self.graph
        g = self.g
        operands = [x for node in self.body for x in node.inputs if x not in self.body]
        if self.next_state not in self.body:
            operands.append(self.next_state)
        early = {*graph.nodes[: graph.nodes.index(self.start)], *graph.needed_by(operands)}
        g.nodes += [node for node in graph.nodes if node in early]

        g.sources = self.end.sources
        results = build_loop(g, self._iteration, [self.start.inputs[0]], None, self.tokens)
        new = {self.end: results.values[0]}
        for node, stack in zip(self.outputs, results.stacks, strict=True):
            axis = self._token_axis(node)
            assert axis is not None
            new[node] = g.reshape(g.move_axis(stack, 0, axis), node.shape)
        for node in graph.nodes:
            if node in self.dependent and node not in self.body and node is not self.end:
                g.sources = node.sources
                new[node] = g.add(node.op, *(new.get(x, x) for x in node.inputs))
            elif node not in self.dependent and node not in early:
                g.nodes.append(node)
        kept = {name: x for name, x in graph.names.items() if x.node in new or x.node not in self.body}
        return replace(
            graph,
            nodes=g.nodes,
            outputs=[new.get(node, node) for node in graph.outputs],
            updates={target: new.get(value, value) for target, value in graph.updates.items()},
            names={name: alias.moved_to(new.get(alias.node, alias.node)) for name, alias in kept.items()},
        )

    def _is_large(self, node: Node) -> bool:
        """Tell whether `node` has as many elements as all the tokens' states, which are too many to store."""
        return self._token_axis(node) is not None and typical(node.type.count) >= typical(self.start.type.count)

    def _find_body(self) -> set[Node]:
        """Find the nodes that lead from one state to the next, and those that reduce a state to something smaller."""
        reached = {self.start}
        for node in self.graph.nodes:
            reads_state = any(x in reached and self._is_large(x) for x in node.inputs)
            has_weight = isinstance(node.op, MatMul) and node.inputs[1].rank == 2
            if reads_state and isinstance(node.op, _LOOPED_OPERATORS) and not has_weight:
                reached.add(node)
        return self.dependent.intersection(self.graph.needed_by([self.next_state, *reached]))

    def _token_axis(self, node: Node) -> int | None:
        """Find the axis that runs over the tokens. Where it is merged with others, a batch is always outermost."""
        axes = [axis for axis, extent in enumerate(node.shape) if self.token_symbol in variables(extent)]
        return axes[0] if axes else None

    def _for_one_token(self, sizes: Shape) -> Shape:
        return tuple(substitute(size, {self.token_symbol: 1}) for size in sizes)

    def _iteration(self, token: Size, carried: list[Node]) -> BodyResults:
        g = self.g
        (states,) = carried
        chunk = g.read_size(g.slice(self.start.inputs[1], 0, token, 1), states.shape[0] - 1)
        built = {self.start: g.slice(states, 0, chunk, 1)}

        def value(node: Node) -> Node:
            """Give one token's part of `node`. What is large is computed in the loop, even if it need not be."""
            if node not in built:
                is_large = isinstance(node.op, _LOOPED_OPERATORS) and self._is_large(node.base)
                if node in self.body or is_large:
                    operands = [value(x) for x in node.inputs]
                    g.sources = node.sources
                    built[node] = self._rebuild(node, operands)
                else:
                    built[node] = self._slice(node, token)
            return built[node]

        rows = [value(node) for node in self.outputs]
        next_state = g.reshape(value(self.next_state), states.shape[1:])
        g.sources = self.end.sources
        return BodyResults(None, [next_state], rows, replaced_row=chunk)

    def _slice(self, node: Node, token: Size) -> Node:
        """View one token's part of a value that is computed before the loop."""
        axis = self._token_axis(node)
        if axis is None:
            return node
        shape = self._for_one_token(node.shape)
        if isinstance(node.op, Full):
            return self.g.add(Full(node.op.literal, replace(node.type, shape=shape)))
        if node.type.count != self.tokens * replace(node.type, shape=shape).count:
            raise Unsupported("mixes the sequences of a batch")
        return self.g.slice(node, axis, token * shape[axis], shape[axis])

    def _rebuild(self, node: Node, operands: list[Node]) -> Node:
        """Build `node` for one token, from its operands for that token."""
        g = self.g
        op = node.op
        if not isinstance(op, _LOOPED_OPERATORS):
            raise Unsupported(f"uses {node.sources[0].operator}")
        if isinstance(op, ViewOp):
            shape = self._for_one_token(node.shape)
            return g.view(operands[0], shape, self._for_one_token(op.source_index(identity(shape))))
        if isinstance(op, MatMul) and operands[1].rank > 2:
            # One side is a vector, for which a matmul would pack the other side and waste most of each tile.
            a, b = operands
            terms = g.apply(pw.MULTIPLY, g.reshape(a, (*a.shape, 1)), g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))
            return g.add(Reduce("sum"), g.move_axis(terms, -2, -1))
        return g.add(op, *operands)
