"""Writes the kernel that computes a stored node."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorglass.ir.blocks import QuantizeBlocks
from tensorglass.ir.branches import BranchPath
from tensorglass.ir.convolution import PackedConvolution
from tensorglass.ir.graph import Alias, Node, Source, merged_sources
from tensorglass.ir.indexing import Index, axes_of, flatten, identity, may_repeat, unflatten
from tensorglass.ir.operators import (
    Attention,
    Choice,
    Concat,
    Full,
    Gather,
    Indexed,
    Iota,
    MatMul,
    Reduce,
    Scan,
    Scatter,
    Sort,
    ViewOp,
)
from tensorglass.ir.paging import PagedAttention
from tensorglass.ir.pointwise import ADD, Elementwise
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import Axis, Size, at_least, axes_in, stride_along, substitute, typical
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import WinogradInput, WinogradOutput
from tensorglass.schedule.costs import title_of
from tensorglass.schedule.fusion import Fusion, fold_axis
from tensorglass.schedule.kernels import (
    Access,
    AttentionKernel,
    BlockMatMulKernel,
    ConvolutionKernel,
    DepthwiseKernel,
    Kernel,
    LibraryKernel,
    MatMulKernel,
    PagedAttentionKernel,
    QuantizeKernel,
    RecurrenceKernel,
    ScanKernel,
    SortKernel,
    Store,
    Strided,
    WinogradInputKernel,
    WinogradOutputKernel,
)
from tensorglass.schedule.loops import loop_kernel
from tensorglass.schedule.operands import (
    LIBRARY_OPERATORS,
    Operand,
    attention_axes,
    image_axes,
    matmul_axes,
    operands_of,
    paged_attention_axes,
    position,
    recurrence_axes,
    scan_axes,
    window_axes,
)
from tensorglass.schedule.terms import (
    Accumulator,
    Apply,
    Body,
    Choose,
    Constant,
    Guards,
    Load,
    Lookup,
    Position,
    Reduction,
    Term,
)


@dataclass(frozen=True)
class Launch:
    """One use of a kernel, or of the host if there is none. `buffers[0]` is written and the others are read."""

    kernel: Kernel | None
    buffers: tuple[Node, ...]
    sources: tuple[Source, ...]
    # The operator to blame when term number n of the kernel fails its check.
    checks: dict[int, Source] = field(default_factory=dict)
    # The launch is skipped unless these conditions hold.
    path: BranchPath = ()
    title: Source | None = None

    @property
    def reads(self) -> tuple[Node, ...]:
        return (*self.buffers[1:], *(condition for condition, _ in self.path))


def pieces_of(concatenation: Node) -> list[tuple[Node, ViewOp]]:
    assert isinstance(concatenation.op, Concat)
    return list(zip(concatenation.inputs, concatenation.op.slices([x.type for x in concatenation.inputs]), strict=True))


def lower(node: Node, fusion: Fusion) -> list[Launch]:
    """The launches that compute `node`. A scatter has two, to fill the table and to update it, as has a choice."""
    if node in fusion.piecewise:
        left = [(x, place) for x, place in pieces_of(node) if x not in fusion.destinations]
        return [KernelWriter(node, fusion, Alias(node, place)).pointwise(x) for x, place in left]
    if whole := fusion.destinations.get(node):
        return [KernelWriter(node, fusion, Alias(whole, dict(pieces_of(whole))[node])).matmul()]
    writer = KernelWriter(node, fusion)
    if isinstance(node.op, Attention):
        return [writer.attention(node.op)]
    if isinstance(node.op, LIBRARY_OPERATORS):
        return [writer.library()]
    if isinstance(node.op, PagedAttention):
        return [writer.paged_attention(node.op)]
    if isinstance(node.op, QuantizeBlocks):
        writer.access(*operands_of(node))
        return [writer.launch(QuantizeKernel(node.shape, node.op.bits))]
    if isinstance(node.op, Scan):
        kernel = ScanKernel(*scan_axes(node), writer.access(*operands_of(node)), node.dtype, node.op.combine)
        return [writer.launch(kernel)]
    if isinstance(node.op, Sort):
        return [writer.launch(SortKernel(*scan_axes(node), writer.access(*operands_of(node)), node.op.count))]
    if isinstance(node.op, Recurrence):
        return [writer.recurrence(node.op)]
    if isinstance(node.op, WinogradInput):
        (*pixel, channel), x = image_axes(node.inputs[0]), writer.access(*operands_of(node))
        return [writer.launch(WinogradInputKernel(tuple(pixel), channel, x, node.op.pixels, node.op.before))]
    if isinstance(node.op, Choice):
        condition, *values = node.inputs
        copies = (KernelWriter(node, fusion).pointwise(value) for value in values)
        return [replace(copy, path=((condition, n == 0),)) for n, copy in enumerate(copies)]
    if isinstance(node.op, Scatter):
        return [writer.pointwise(node.inputs[0]), KernelWriter(node, fusion).scatter(node.op)]
    return [writer.matmul() if node in fusion.matmuls else writer.pointwise(node)]


class KernelWriter:
    def __init__(self, root: Node, fusion: Fusion, part: Alias | None = None) -> None:
        """The result goes to the root's own buffer, unless it is to be `part` of a larger one."""
        self.root, self.fusion, self.part = root, fusion, part
        self.loops = identity(part.view.shape if part else root.shape)
        self.buffers = {part.node if part else root: 0}
        self.terms: dict[Term, int] = {}
        self.values: dict[tuple[Node, Index, Guards], int] = {}
        self.fused: list[Node] = []
        self.checks: dict[int, Source] = {}

    def launch(self, kernel: Kernel) -> Launch:
        # Views and constants are shared between layers, and would bring in the sources of all of them.
        working = [node for node in (*self.fused, self.root) if not isinstance(node.op, ViewOp | Full | Iota)]
        working = working or [self.root]
        return Launch(kernel, tuple(self.buffers), merged_sources(working), self.checks, title=title_of(working))

    def pointwise(self, node: Node) -> Launch:
        return self.launch(loop_kernel(self.loops, self.store(node, self.loops)))

    def scatter(self, op: Scatter) -> Launch:
        _, updates, *indices = self.root.inputs
        self.loops = identity(updates.shape)
        target = op.table_index(updates.shape, self.loops, self.look_up(self.root, op, indices, self.loops))
        store = replace(self.store(updates, self.loops), offset=flatten(target, self.root.shape))
        return self.launch(
            replace(
                loop_kernel(self.loops, store),
                ordered=bool(indices) or _repeats(store.offset, self.loops),
                combine=op.combine,
            )
        )

    def matmul(self) -> Launch:
        matmul = self.fusion.matmuls[self.root]
        batch, row, column, depth = matmul_axes(matmul)
        a, b = map(self.access, operands_of(matmul))
        width = None if isinstance(matmul.op, MatMul | WinogradOutput) else typical(matmul.inputs[1].shape[2])
        if not isinstance(op := matmul.op, PackedConvolution):
            rows = unflatten(position(batch) * row.extent + position(row), self.root.shape[:-1])
            store = self.store(self.root, (*rows, position(column)))
            if isinstance(op, WinogradOutput):
                return self.launch(WinogradOutputKernel(batch, row, column, depth, a, b, width, store, op.pixels))
            if scales := matmul.inputs[1].type.scales:
                return self.launch(BlockMatMulKernel(batch, row, column, depth, a, b, width, store, scales.bits))
            return self.launch(MatMulKernel(batch, row, column, depth, a, b, width, store))
        channel = position(batch) * column.extent + position(column)
        store = self.store(self.root, (*unflatten(position(row), self.root.shape[:-1]), channel))
        pixels, taps, read = window_axes(matmul, op)
        margins = (m for at, extent in zip(read, matmul.inputs[0].shape, strict=False) for m in (at, extent - 1 - at))
        guards = tuple(margin for margin in margins if not at_least(margin, 0))
        kind = DepthwiseKernel if op.depthwise else ConvolutionKernel
        return self.launch(kind(batch, row, column, depth, a, b, width, store, pixels, taps, guards))

    def attention(self, op: Attention) -> Launch:
        batch, head, query, key, feature, value_feature = attention_axes(self.root)
        q, k, v, *masks = map(self.access, operands_of(self.root))
        out = Access(0, flatten([position(axis) for axis in (batch, query, head, value_feature)], self.root.shape))
        axes, mask = (batch, head, query, key, feature, value_feature), masks[0] if masks else None
        return self.launch(AttentionKernel(*axes, q, k, v, mask, out, op.scale, op.causal, op.undefined))

    def paged_attention(self, op: PagedAttention) -> Launch:
        parts: list[Any] = [*paged_attention_axes(self.root), *map(self.access, operands_of(self.root))]
        self.checks[0] = self.root.sources[0]
        return self.launch(PagedAttentionKernel(*parts, scale=op.scale, window=op.window))

    def library(self) -> Launch:
        root, operands = self.root, operands_of(self.root)
        slides = getattr(root.op, "windows", ())
        axes = axes_of(root.shape) if slides else matmul_axes(root)[:3]
        result = Access(0, flatten([*map(position, axes)], [axis.extent for axis in axes]))
        tensors = (_strided(result, axes), *(_strided(self.access(x), x.even) for x in operands))
        settings = tuple((slide.before, slide.stride, slide.dilation) for slide in slides)
        return self.launch(LibraryKernel(tensors, settings))

    def recurrence(self, op: Recurrence) -> Launch:
        (time, row), (_, features, width) = recurrence_axes(self.root), self.root.inputs[1].shape
        accesses = (self.access(operand) for operand in operands_of(self.root))
        starts = [
            replace(x, offset=substitute(x.offset, dict.fromkeys(axes_in(x.offset) - {time, row}, 0))) for x in accesses
        ]
        inputs, weights, bias, initial = starts
        return self.launch(
            RecurrenceKernel(time, row, op.cell, features, inputs, weights, bias, initial, typical(width))
        )

    def access(self, operand: Operand) -> Access:
        if operand.node in self.fusion.stored:
            return Access(self.buffer(operand.node), flatten(operand.index, operand.node.shape))
        offset = operand.offset_in_base()
        assert offset is not None
        return Access(self.buffer(operand.node.base), offset)

    def buffer(self, node: Node) -> int:
        return self.buffers.setdefault(node, len(self.buffers))

    def store(self, node: Node, index: Index) -> Store:
        value = self.value(node, index)
        if self.part:
            node, index = self.part.node, self.part.view.source_index(index)
        return Store(Body(self.terms), value, flatten(index, node.shape))

    def add(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))

    def value(self, node: Node, index: Index, guards: Guards = ()) -> int:
        """The number of the term that is `node` at `index`."""
        key = (node, index, guards)
        if key not in self.values:
            if node is not self.root and node in self.fusion.stored:
                sizes = (flatten(index, node.shape), *guards)
                self.values[key] = self.add(Load(node.dtype, sizes=sizes, buffer=self.buffer(node)))
            else:
                self.values[key] = self.compute(node, index, guards)
                self.fused.append(node)
        return self.values[key]

    def compute(self, node: Node, index: Index, guards: Guards) -> int:
        op, dtype = node.op, node.dtype
        if isinstance(op, ViewOp):
            return self.value(node.base, op.source_index(index), guards)
        if isinstance(op, Full):
            return self.add(Constant(dtype, literal=op.literal))
        if isinstance(op, Iota):
            return self.add(Position(dtype, sizes=ViewOp((op.value,), op.shape).source_index(index)))
        if isinstance(op, Elementwise):
            term = self.add(Apply(dtype, tuple([self.value(x, index, guards) for x in node.inputs]), op=op))
            if op.can_fail:
                self.checks[term] = node.sources[0]
            return term
        if isinstance(op, Concat):
            pieces = zip(node.inputs, op.pieces(index, [x.type for x in node.inputs]), strict=True)
            *earlier, (result, _) = [(self.value(x, inner, guards + bounds), bounds) for x, (inner, bounds) in pieces]
            for value, bounds in reversed(earlier):
                result = self.add(Choose(dtype, (value, result), bounds))
            return result
        if isinstance(op, Gather):
            positions = self.look_up(node, op, node.inputs[1:], index)
            return self.value(node.inputs[0], op.table_index(node.shape, index, positions))
        if isinstance(op, Reduce):
            axis = fold_axis(self.loops, index, node)
            row = self.value(node.inputs[0], (*index, position(axis)))
            return self.add(Reduction(dtype, (row,), combine=op.combine, axis=axis))
        assert node is self.fusion.matmuls[self.root]
        result = self.add(Accumulator(dtype, sizes=tuple(axis.expr for axis in matmul_axes(node)[:3])))
        for bias in node.inputs[2:]:
            result = self.add(Apply(dtype, (result, self.value(bias, index[-1:])), op=ADD))
        return result

    def look_up(self, node: Node, op: Indexed, indices: Sequence[Node], index: Index) -> list[Size]:
        positions: list[Size] = []
        for lookup, x in zip(op.lookups, indices, strict=True):
            value = self.value(x, index)
            axis = Axis(f"t{len(self.terms)}", lookup.extent)
            self.checks[self.add(Lookup(DType.I64, (value,), axis=axis, wraps=op.wraps))] = node.sources[0]
            positions.append(axis.expr)
        return positions


def _strided(access: Access, axes: Sequence[Axis]) -> Strided:
    strides = tuple(stride_along(access.offset, axis) or 0 for axis in axes)
    start = substitute(access.offset, dict.fromkeys(axes, 0))
    return Strided(access.buffer, tuple(axis.extent for axis in axes), strides, start)


def _repeats(offset: Size, loops: Index) -> bool:
    """Whether an evenly strided store may meet one element twice, as one through `as_strided` can."""
    strides = {axis: stride_along(offset, axis) for axis in axes_in(*loops)}
    return may_repeat((typical(stride), typical(axis.extent)) for axis, stride in strides.items() if stride is not None)
