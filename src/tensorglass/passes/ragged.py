"""Turns the graph of one sequence into that of a ragged batch, whose sequences are packed end to end.

It is `vmap` for sequences of different lengths. Each value of the old graph, whose shape may have the length L, gets
one of three layouts:

- *Shared*: it depends on no input, and its element at a position is the same at any length. It is computed once, with
  L as the longest length. Position embeddings, windows and relative biases are such values.
- *Packed*: it has one axis of length L, which becomes the axis of all the batch's tokens. Nearly all the work is here.
- *Stacked*: it has no such axis, or several, and gets a first axis for the sequences. Axes of length L are padded to
  the longest, with values that no result depends on.

Only attention, reductions and scans may mix the tokens of a sequence.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, replaced
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, Shape, axes_of, identity
from tensorglass.ir.operators import (
    Attention,
    Concat,
    Full,
    Gather,
    Input,
    Iota,
    MatMul,
    Normalization,
    Reduce,
    Scan,
    Scatter,
    Sort,
    ViewOp,
    Weight,
)
from tensorglass.ir.searching import SearchSorted
from tensorglass.ir.sizes import Axis, Size, Symbol, Variable, at_least, axes_in, stride_along, substitute, variables
from tensorglass.ir.spans import SpanAttention
from tensorglass.ir.types import DType, TensorType

I64 = DType.I64
_ROW_OPERATORS = (Normalization, Reduce, Scan, Sort)


class NotRagged(Exception):
    """The graph does something along its sequence that has no form in a ragged batch. The message says what."""


class _Layout(enum.Enum):
    PACKED = enum.auto()
    STACKED = enum.auto()


def batch_ragged(graph: Graph, length: Symbol, tokens: Symbol, sequences: Symbol) -> Graph:
    """Batch a graph whose inputs are `[1, length]` and whose outputs are `[1, ...]`, or raise `NotRagged`.

    Its inputs become `[tokens]`, and its outputs `[sequences, ...]`. These int64 inputs follow its own:

    - `positions[tokens]` and `owners[tokens]`: each token's place in its sequence, and the number of that sequence.
    - `firsts[sequences]` and `lasts[sequences]`: each sequence's first and last token.
    - `longest[length]`: only its shape counts, which is the length of the longest sequence.
    """
    if graph.updates:
        raise NotRagged("it changes its own buffers on each call")
    return _Batcher(graph, length, tokens, sequences).run()


@dataclass(frozen=True)
class _Domain:
    """The elements of a value of the old shape `shape`, in a layout with the shape `new_shape`."""

    shape: Shape
    layout: _Layout
    new_shape: Shape
    token_axis: int | None  # In both shapes, if it is packed.


class _Batcher:
    """Builds the batched graph. Shared nodes are carried over as they are, and views are rebuilt for each reader."""

    def __init__(self, graph: Graph, length: Symbol, tokens: Symbol, sequences: Symbol) -> None:
        self.graph = graph
        self.length = length
        self.tokens = tokens.expr
        self.sequences = sequences.expr
        self.g = GraphBuilder()
        self.shared: set[Node] = set()
        self.batched: dict[Node, tuple[Node, _Layout]] = {}

        self.g.sources = graph.inputs[0].sources
        self.inputs = [self._input(x.op.name, self.tokens, x.dtype) for x in graph.inputs if isinstance(x.op, Input)]
        for old, new in zip(graph.inputs, self.inputs, strict=True):
            self.batched[old] = self.g.reshape(new, (1, self.tokens)), _Layout.PACKED
        self.positions = self._input("positions", self.tokens)
        self.owners = self._input("owners", self.tokens)
        self.firsts = self._input("firsts", self.sequences)
        self.lasts = self._input("lasts", self.sequences)
        self.inputs += [self.positions, self.owners, self.firsts, self.lasts, self._input("longest", length.expr)]

    def _input(self, name: str, extent: Size, dtype: DType = I64) -> Node:
        return self.g.add(Input(name, TensorType((extent,), dtype)))

    def run(self) -> Graph:
        g = self.g
        for node in self.graph.nodes:
            g.sources = node.sources
            if self._is_shared(node):
                self.shared.add(node)
                g.nodes.append(node)
            elif not isinstance(node.op, Input | ViewOp | Iota):
                try:
                    self.batched[node] = self._batch(node)
                except NotRagged as reason:
                    raise NotRagged(f"{node.sources[0]} {reason}") from None
        outputs = [self._whole(x) for x in self.graph.outputs]
        names = {name: found for name, alias in self.graph.names.items() if (found := self._named(alias))}
        return Graph(g.nodes, self.inputs, outputs, names=names, weights=self.graph.weights)

    def _whole(self, node: Node) -> Node:
        """Give a value as the user sees it. In a stacked one, the sequences take the place of a batch of one."""
        layout = self._natural_layout(node.shape)
        x = self._read(node, layout)
        has_batch_axis = layout is _Layout.STACKED and node.shape[:1] == (1,)
        return self.g.reshape(x, (self.sequences, *node.shape[1:])) if has_batch_axis else x

    def _named(self, alias: Alias) -> Alias | None:
        """Find a module's output in the new graph, for the debugger. One that has no layout loses its name."""
        is_by_token = alias.view.shape.count(self.length.expr) == 1
        if alias.node in self.shared and not is_by_token:
            return alias
        self.g.sources = alias.node.sources
        try:
            return Alias.of(self._whole(GraphBuilder().add(alias.view, alias.node)))
        except NotRagged:
            return None

    # Which values are shared

    def _uses_length(self, *sizes: Size) -> bool:
        """Tell whether `sizes` depend on the length, or on a size that Python derives from it."""
        return any(isinstance(variable, Symbol) for variable in variables(*sizes))

    def _is_shared(self, node: Node) -> bool:
        """Tell whether `node` at any length is a corner of `node` at a greater length, whatever the inputs are."""
        op = node.op
        grows_with_length = (x == self.length.expr or not self._uses_length(x) for x in node.shape)
        if not self.shared.issuperset(node.inputs) or not all(grows_with_length):
            return False
        if isinstance(op, Iota):
            return not self._uses_length(op.value)
        if isinstance(op, ViewOp):
            return not self._uses_length(*op.index)
        if isinstance(op, Gather):
            return not self._uses_length(*op.index) and not self._wraps_around_length(op, node.inputs[1:])
        if isinstance(op, Concat):
            return not self._uses_length(*(x.shape[op.axis] for x in node.inputs[:-1]))
        if isinstance(op, Weight | Full | pw.Elementwise | Scan):
            return True
        return isinstance(op, (*_ROW_OPERATORS, MatMul, SearchSorted)) and not self._uses_length(
            node.inputs[0].shape[-1]
        )

    def _is_fixed_vector(self, node: Node) -> bool:
        return node in self.shared and node.rank == 1 and not self._uses_length(*node.shape)

    def _wraps_around_length(self, op: Gather, indices: Sequence[Node]) -> bool:
        """Tell whether a gather may count a position from the end of the sequence."""
        return op.wraps and any(
            self._uses_length(lookup.extent) and not (isinstance(x.op, Iota) and at_least(x.op.value, 0))
            for lookup, x in zip(op.lookups, indices, strict=True)
        )

    # The rule for each operator

    def _natural_layout(self, shape: Shape) -> _Layout:
        return _Layout.PACKED if shape.count(self.length.expr) == 1 else _Layout.STACKED

    def _batch(self, node: Node) -> tuple[Node, _Layout]:
        """Build the batched form of a node that is not shared."""
        g = self.g
        op = node.op
        layout = self._natural_layout(node.shape)
        if isinstance(op, Attention):
            return self._attention(op, *node.inputs), _Layout.PACKED
        if isinstance(op, Gather) and not self._wraps_around_length(op, node.inputs[1:]):
            table, *indices = node.inputs
            lookups = {lookup: self._read(x, layout) for lookup, x in zip(op.lookups, indices, strict=True)}
            return self._fetch(table, op.index, self._domain(node.shape, layout), lookups, op.wraps), layout
        if isinstance(op, Concat) and not self._uses_length(node.shape[op.axis]):
            axis = op.axis if layout is _Layout.PACKED else op.axis + 1
            return g.add(Concat(axis), *(self._read(x, layout) for x in node.inputs)), layout
        if isinstance(op, pw.Elementwise):
            return g.add(op, *(self._read(x, layout) for x in node.inputs)), layout
        if isinstance(op, MatMul) and self.shared.issuperset(node.inputs[1:]):
            a, b, *bias = node.inputs
            if not self._uses_length(*b.shape) and (b.rank == 2 or layout is _Layout.PACKED):
                return g.add(op, self._read(a, layout), b, *bias), layout
        if isinstance(op, SearchSorted) and self._is_fixed_vector(node.inputs[0]):
            return g.add(op, node.inputs[0], self._read(node.inputs[1], layout)), layout
        if isinstance(op, _ROW_OPERATORS):
            x = node.inputs[0]
            if not self._uses_length(x.shape[-1]):
                return g.add(op, *(self._read(operand, layout) for operand in node.inputs)), layout
            if isinstance(op, Scan):  # Padding follows a row's elements, and so does not reach them.
                return g.add(op, self._read(x, _Layout.STACKED)), _Layout.STACKED
            if isinstance(op, Reduce) and self._natural_layout(x.shape) is _Layout.PACKED:
                return self._segment_reduction(op, self._read(x, _Layout.PACKED)), _Layout.STACKED
        raise NotRagged("has no form for a ragged batch")

    def _attention(self, op: Attention, q: Node, k: Node, v: Node, *masks: Node) -> Node:
        length = self.length.expr
        if q.shape[0] != 1 or (q.shape[2], k.shape[2]) != (length, length):
            raise NotRagged("is not the attention of a whole sequence to itself")
        operands = [self._read(x, _Layout.PACKED) for x in (q, k, v)]
        operands += [self.g.reshape(self._read(x, _Layout.STACKED), (self.sequences, *x.shape[1:])) for x in masks]
        spans = SpanAttention(op.scale, op.causal, op.undefined, longest=length)
        return self.g.add(spans, *operands, self.firsts, self.lasts)

    def _segment_reduction(self, op: Reduce, packed: Node) -> Node:
        """Reduce each sequence's part of the last axis, one token after the other."""
        g = self.g
        by_token = g.move_axis(packed, -1, 0)
        token, *others = identity(by_token.shape)
        start = pw.reduction_identity(op.combine, packed.dtype)
        totals = g.full((self.sequences, *by_token.shape[1:]), start, packed.dtype)
        owner = Axis("owner", self.sequences)
        scatter = Scatter((owner.expr, *others), (owner,), wraps=False, combine=op.combine)
        return g.add(scatter, totals, by_token, g.view(self.owners, by_token.shape, (token,)))

    # Reading a value in a layout

    def _domain(self, shape: Shape, layout: _Layout) -> _Domain:
        if any(self._uses_length(extent) and extent != self.length.expr for extent in shape):
            raise NotRagged(f"has the shape {list(shape)}")
        if layout is _Layout.STACKED:
            return _Domain(shape, layout, (self.sequences, *shape), None)
        axis = shape.index(self.length.expr)
        return _Domain(shape, layout, replaced(shape, axis, self.tokens), axis)

    def _read(self, node: Node, layout: _Layout) -> Node:
        """Give any node of the old graph in `layout`."""
        domain = self._domain(node.shape, layout)
        if isinstance(node.op, Full):
            return self.g.full(domain.new_shape, node.op.value, node.dtype)
        if isinstance(node.op, Iota):
            return self._evaluate(node.op.value, domain)
        alias = Alias.of(node)
        return self._fetch(alias.node, alias.view.index, domain, {})

    def _by_token(self, values: Node, domain: _Domain) -> Node:
        """Broadcast one value for each token over a packed domain."""
        assert domain.token_axis is not None
        return self.g.view(values, domain.new_shape, (identity(domain.new_shape)[domain.token_axis],))

    def _by_sequence(self, values: Node, domain: _Domain) -> Node:
        """Broadcast one value for each sequence over a domain."""
        if domain.layout is _Layout.STACKED:
            return self.g.view(values, domain.new_shape, identity(domain.new_shape)[:1])
        owner = Axis("owner", self.sequences)
        return self._by_token(self.g.add(Gather((owner.expr,), (owner,), wraps=False), values, self.owners), domain)

    def _new_axes(self, domain: _Domain) -> dict[Axis, Size]:
        """Map the axes of a domain's old shape to those of its new one."""
        new = identity(domain.new_shape)
        return dict(zip(axes_of(domain.shape), new[len(new) - len(domain.shape) :], strict=True))

    def _evaluate(self, value: Size, domain: _Domain) -> Node:
        """Compute an index expression over a domain, with each sequence's own length and positions."""
        g = self.g
        unknowns: dict[Variable, Node] = {}
        if self.length in variables(value):
            lengths = g.apply(pw.ADD, g.apply(pw.SUBTRACT, self.lasts, self.firsts), 1)
            unknowns[self.length] = self._by_sequence(lengths, domain)
        if domain.token_axis is not None and (token := axes_of(domain.shape)[domain.token_axis]) in axes_in(value):
            unknowns[token] = self._by_token(self.positions, domain)
        rest = substitute(value, dict.fromkeys(unknowns, 0))
        steps = [stride_along(value, variable) for variable in unknowns]
        if self._uses_length(rest) or not all(isinstance(step, int) for step in steps):
            raise NotRagged(f"computes {value}")
        total = g.add(Iota(substitute(rest, self._new_axes(domain)), domain.new_shape))
        for tensor, step in zip(unknowns.values(), steps, strict=True):
            assert isinstance(step, int)
            total = g.apply(pw.ADD, total, g.apply(pw.MULTIPLY, tensor, step))
        return total

    def _fetch(
        self, table: Node, index: Index, domain: _Domain, given: Mapping[Axis, Node], wraps: bool = False
    ) -> Node:
        """Read the old node `table` at `index`, for each element of a domain, as a view or else as a gather.

        `index` is written in the axes of the domain's old shape, and in lookups whose values are `given`.
        """
        if isinstance(table.op, ViewOp) and table not in self.shared:
            index = table.op.source_index(index)
            table = table.base
        if table not in self.shared and table not in self.batched:
            raise NotRagged("reads an `arange` that depends on the length")
        source, layout = (table, None) if table in self.shared else self.batched[table]
        lookups = dict(given)

        def looked_up(name: str, extent: Size, values: Node) -> Size:
            lookup = Axis(name, extent)
            lookups[lookup] = values
            return lookup.expr

        axes = self._new_axes(domain)
        token = None if domain.token_axis is None else axes_of(domain.shape)[domain.token_axis]
        row_axis = table.shape.index(self.length.expr) if layout is _Layout.PACKED else None
        local = index if row_axis is None else replaced(index, row_axis, 0)
        if self._uses_length(*local):
            raise NotRagged("reads at a position that depends on the length")

        row: Size = 0
        if row_axis is not None and token is not None and index[row_axis] == token.expr:
            row = axes[token]
        elif row_axis is not None:
            row = looked_up("row", self.tokens, self._packed_rows(index[row_axis], domain, given))
        if token is not None and token in axes_in(*local):
            axes[token] = looked_up("position", self.length.expr, self._by_token(self.positions, domain))
        new_index = tuple(substitute(size, axes) for size in local)
        if row_axis is not None:
            new_index = replaced(new_index, row_axis, row)
        elif layout is _Layout.STACKED and token is None:
            new_index = (identity(domain.new_shape)[0], *new_index)
        elif layout is _Layout.STACKED:
            new_index = (looked_up("owner", self.sequences, self._by_token(self.owners, domain)), *new_index)

        if not lookups:
            return self.g.view(source, domain.new_shape, new_index)
        return self.g.add(Gather(new_index, tuple(lookups), wraps), source, *lookups.values())

    def _packed_rows(self, position: Size, domain: _Domain, lookups: Mapping[Axis, Node]) -> Node:
        """Find the token at `position` of each element's own sequence. Padding gets that sequence's last token."""
        if position == self.length.expr - 1:
            return self._by_sequence(self.lasts, domain)
        firsts = self._by_sequence(self.firsts, domain)
        if position == 0:
            return firsts
        given: dict[Size, Node] = {lookup.expr: x for lookup, x in lookups.items()}
        if position in given:
            offsets = given[position]
        elif axes_in(position).isdisjoint(lookups):
            offsets = self._evaluate(position, domain)
        else:
            raise NotRagged(f"reads at the position {position}")
        return self.g.apply(pw.MINIMUM, self.g.apply(pw.ADD, firsts, offsets), self._by_sequence(self.lasts, domain))
