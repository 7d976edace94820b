"""Translates the graph nodes that are fused into one kernel into the terms of that kernel's body."""

from collections.abc import Sequence

from tensorglass.ir.graph import Node, Source
from tensorglass.ir.indexing import Index, flatten
from tensorglass.ir.operators import Concat, Full, Gather, Indexed, Iota, Reduce, ViewOp
from tensorglass.ir.pointwise import ADD, Elementwise
from tensorglass.ir.sizes import Axis, Size
from tensorglass.ir.types import DType
from tensorglass.schedule.fusion import Fusion, reduction_axis
from tensorglass.schedule.operands import bias_of, matmul_axes, position
from tensorglass.schedule.terms import (
    Accumulator,
    Apply,
    Constant,
    Guards,
    IndexValue,
    Load,
    Lookup,
    Reduction,
    Select,
    Term,
)


class TermBuilder:
    """The terms and the buffers of one kernel, each numbered in the order of first use. Equal terms are merged.

    The kernel computes the node `root` over the loop index `loops`, and writes to the buffer of the node `output`.
    """

    def __init__(self, root: Node, fusion: Fusion, loops: Index, output: Node) -> None:
        self.root = root
        self.fusion = fusion
        self.loops = loops
        self.buffers = {output: 0}
        self.terms: dict[Term, int] = {}
        self.fused_nodes: list[Node] = []
        # By term number, the operator to blame when that term fails its run-time check.
        self.checks: dict[int, Source] = {}
        self._values: dict[tuple[Node, Index, Guards], int] = {}

    def buffer(self, node: Node) -> int:
        """Return the kernel's number for the buffer of `node`, assigning the next one on first use."""
        return self.buffers.setdefault(node, len(self.buffers))

    def value(self, node: Node, index: Index, guards: Guards = ()) -> int:
        """Return the number of the term for `node` at `index`. A stored node is loaded, and any other is computed."""
        key = (node, index, guards)
        if key not in self._values:
            if node is not self.root and node in self.fusion.stored:
                sizes = (flatten(index, node.shape), *guards)
                self._values[key] = self._add(Load(node.dtype, sizes=sizes, buffer=self.buffer(node)))
            else:
                self._values[key] = self._compute(node, index, guards)
                self.fused_nodes.append(node)
        return self._values[key]

    def look_up(self, node: Node, op: Indexed, indices: Sequence[Node], index: Index) -> list[Size]:
        """Add bounds-checked reads of a gather's or scatter's `indices` at `index`, and return the table positions."""
        positions: list[Size] = []
        for lookup, index_tensor in zip(op.lookups, indices, strict=True):
            value = self.value(index_tensor, index)
            axis = Axis(f"t{len(self.terms)}", lookup.extent)
            term = self._add(Lookup(DType.I64, (value,), axis=axis, wraps=op.wraps))
            self.checks[term] = node.sources[0]
            positions.append(axis.expr)
        return positions

    def _add(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))

    def _compute(self, node: Node, index: Index, guards: Guards) -> int:
        """Add the terms that compute the fused `node` at `index` from its operands, and return the result's number."""
        op = node.op
        if isinstance(op, ViewOp):
            return self.value(node.base, op.source_index(index), guards)
        if isinstance(op, Full):
            return self._add(Constant(node.dtype, literal=op.literal))
        if isinstance(op, Iota):
            return self._add(IndexValue(node.dtype, sizes=ViewOp((op.value,), op.shape).source_index(index)))
        if isinstance(op, Elementwise):
            operands = [self.value(x, index, guards) for x in node.inputs]
            term = self._add(Apply(node.dtype, tuple(operands), op=op))
            if op.can_fail:
                self.checks[term] = node.sources[0]
            return term
        if isinstance(op, Concat):
            return self._concatenation(node, op, index, guards)
        if isinstance(op, Gather):
            positions = self.look_up(node, op, node.inputs[1:], index)
            return self.value(node.inputs[0], op.table_index(node.shape, index, positions))
        if isinstance(op, Reduce):
            axis = reduction_axis(self.loops, index, node)
            (x,) = node.inputs
            element = self.value(x, op.operand_index(index, position(axis)))
            return self._add(
                Reduction(node.dtype, (element,), op.bounds(x.shape, index), combine=op.combine, axis=axis)
            )
        return self._matmul_result(node, index)

    def _concatenation(self, node: Node, op: Concat, index: Index, guards: Guards) -> int:
        """Compute every piece under its own bounds, and select the one within which `index` lies."""
        pieces = op.pieces(index, [x.type for x in node.inputs])
        candidates = []
        for operand, (inner, bounds) in zip(node.inputs, pieces, strict=True):
            candidates.append((self.value(operand, inner, guards + bounds), bounds))
        result, _ = candidates.pop()
        for value, bounds in reversed(candidates):
            result = self._add(Select(node.dtype, (value, result), bounds))
        return result

    def _matmul_result(self, node: Node, index: Index) -> int:
        """Add the terms that start an epilogue: the matmul's accumulator, plus its bias if it has one."""
        assert node is self.fusion.matmuls[self.root]
        batch, row, column, _ = matmul_axes(node)
        result = self._add(Accumulator(node.dtype, sizes=(batch.expr, row.expr, column.expr)))
        for bias in bias_of(node):
            bias_term = self.value(bias, index[-1:])
            result = self._add(Apply(node.dtype, (result, bias_term), op=ADD))
        return result
