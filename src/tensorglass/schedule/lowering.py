"""Lowers each stored node of a fused graph to the kernel launches that compute it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tensorglass.ir.bags import EmbeddingBag
from tensorglass.ir.blocks import QuantizeBlockActivations, QuantizeBlocks
from tensorglass.ir.branches import BranchPath
from tensorglass.ir.control import LoopVariable, Next
from tensorglass.ir.convolution import PackedConvolution, PlanarConvolution, Window
from tensorglass.ir.fused_depthwise import PackedFusedDepthwise
from tensorglass.ir.graph import Alias, Node, Source, merged_sources
from tensorglass.ir.grouped import PackedGroupedMatMul
from tensorglass.ir.indexing import Index, Shape, axes_of, flatten, identity, may_self_overlap, unflatten
from tensorglass.ir.library import MergeRuns
from tensorglass.ir.operators import Attention, Choice, Concat, Full, Iota, MatMul, Scan, Scatter, Sort, ViewOp
from tensorglass.ir.paging import MergedAttention, PagedAttention
from tensorglass.ir.pairing import PackRows, PairedMatMul, PairTerms
from tensorglass.ir.quantization import PackedBlockMatMul, PackedIntegerConvolution, PanelSums
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.reductions import ColumnScan
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.searching import SearchSorted, TruePositions
from tensorglass.ir.sizes import (
    Axis,
    Size,
    at_least,
    axes_in,
    ceil_divide,
    maximum,
    product,
    stride_along,
    substitute,
    typical,
)
from tensorglass.ir.spans import SpanAttention
from tensorglass.ir.suppression import Suppress
from tensorglass.ir.winograd import (
    FILTER_SIZE,
    WinogradConvolution,
    WinogradInput,
    WinogradLine,
    WinogradMatMul,
    WinogradOutput,
)
from tensorglass.schedule.costs import title_of
from tensorglass.schedule.fusion import Fusion, copied_by
from tensorglass.schedule.kernels import (
    Access,
    AttentionKernel,
    BagKernel,
    BlockMatMulKernel,
    CompactionKernel,
    ConvolutionKernel,
    DepthwiseKernel,
    FusedDepthwiseKernel,
    IntegerConvolutionKernel,
    IntegerDepthwiseKernel,
    Kernel,
    LibraryKernel,
    MatMulKernel,
    MergeKernel,
    PackRowsKernel,
    PagedAttentionKernel,
    PairedMatMulKernel,
    PairTermsKernel,
    PanelSumsKernel,
    PlanarConvolutionKernel,
    QuantizeActivationsKernel,
    QuantizeKernel,
    RecurrenceKernel,
    RowBlocks,
    SamplingKernel,
    ScaledBlockMatMulKernel,
    ScanKernel,
    SearchKernel,
    SortKernel,
    SpanAttentionKernel,
    Store,
    StridedTensor,
    SuppressionKernel,
    WinogradConvolutionKernel,
    WinogradInputKernel,
    WinogradLineKernel,
    WinogradMatMulKernel,
    WinogradOutputKernel,
)
from tensorglass.schedule.loops import loop_kernel
from tensorglass.schedule.operands import (
    LIBRARY_OPERATORS,
    Operand,
    attention_axes,
    bag_axes,
    bias_entry_axis,
    image_axes,
    matmul_axes,
    operands_of,
    packed_row_axes,
    paged_attention_axes,
    planar_axes,
    position,
    recurrence_axes,
    sampling_axes,
    scan_axes,
    search_axes,
    span_rows,
    suppression_axes,
    window_axes,
    winograd_axes,
)
from tensorglass.schedule.term_builder import TermBuilder
from tensorglass.schedule.terms import Body, Guards


@dataclass(frozen=True)
class Launch:
    """One step of a schedule: a kernel with the buffers that it runs on, or else a marker or a call to the host."""

    kernel: Kernel | None
    # The node behind each of the kernel's buffer numbers. The first is written and the others are read.
    buffers: tuple[Node, ...]
    # The model's operators that the launch computes.
    sources: tuple[Source, ...]
    # The operator to blame when term number n of the kernel fails its check.
    checks: dict[int, Source] = field(default_factory=dict)
    # The launch is skipped unless these branch conditions hold.
    path: BranchPath = ()
    # The source that labels the launch in reports and profiles.
    title: Source | None = None

    @property
    def reads(self) -> tuple[Node, ...]:
        """The nodes that the launch reads: its input buffers and its branch conditions."""
        return (*self.buffers[1:], *(condition for condition, _ in self.path))


def pieces_of(concatenation: Node) -> list[tuple[Node, ViewOp]]:
    """Pair each operand of a concatenation with the slice of the result that it fills."""
    assert isinstance(concatenation.op, Concat)
    slices = concatenation.op.slices([x.type for x in concatenation.inputs])
    return list(zip(concatenation.inputs, slices, strict=True))


def lower(node: Node, fusion: Fusion) -> list[Launch]:
    """Build the launches that compute the stored `node`.

    Most nodes take one. A scatter takes two, to fill the table and to update it. A choice takes one for each branch,
    and a piecewise concatenation one for each piece that no matmul writes.
    """
    if node in fusion.piecewise:
        remaining = [(piece, view) for piece, view in pieces_of(node) if piece not in fusion.destinations]
        return [KernelWriter(node, fusion, Alias(node, view)).pointwise(piece) for piece, view in remaining]
    if concatenation := fusion.destinations.get(node):
        view = dict(pieces_of(concatenation))[node]
        return [KernelWriter(node, fusion, Alias(concatenation, view)).matmul()]
    op = node.op
    if isinstance(op, Choice):
        condition, then, otherwise = node.inputs
        return [
            replace(KernelWriter(node, fusion).pointwise(then), path=((condition, True),)),
            replace(KernelWriter(node, fusion).pointwise(otherwise), path=((condition, False),)),
        ]
    if isinstance(op, LoopVariable | Next):
        return [KernelWriter(node, fusion).pointwise(copied_by(node))]
    if isinstance(op, Scatter):
        return [KernelWriter(node, fusion).pointwise(node.inputs[0]), KernelWriter(node, fusion).scatter(op)]
    return [KernelWriter(node, fusion).single_launch()]


class KernelWriter:
    """A builder for one launch that computes the stored node `root`. Each writer is used once.

    The result goes to the root's own buffer, unless `destination` gives a slice of a larger one.
    """

    def __init__(self, root: Node, fusion: Fusion, destination: Alias | None = None) -> None:
        self.root = root
        self.fusion = fusion
        self.destination = destination
        loops = identity(destination.view.shape if destination else root.shape)
        self.builder = TermBuilder(root, fusion, loops, output=destination.node if destination else root)

    def single_launch(self) -> Launch:
        """Build the launch for a root that takes only one, with the kind of kernel that its operator calls for."""
        op = self.root.op
        if isinstance(op, Attention):
            return self._attention(op)
        if isinstance(op, LIBRARY_OPERATORS):
            return self._library()
        if isinstance(op, PagedAttention):
            return self._paged_attention(op)
        if isinstance(op, QuantizeBlocks):
            self._accesses(self.root)  # Makes the operand buffer 1.
            return self._launch(QuantizeKernel(self.root.shape, op.bits))
        if isinstance(op, QuantizeBlockActivations):
            row, column = scan_axes(self.root)
            (x,) = self._accesses(self.root)
            return self._launch(QuantizeActivationsKernel(row=row, column=column, x=x, weight_bits=op.weight_bits))
        if isinstance(op, PanelSums):
            self._accesses(self.root)  # Makes the operand buffer 1.
            return self._launch(PanelSumsKernel(self.root.inputs[0].shape[:3]))
        if isinstance(op, PairTerms):
            self._accesses(self.root)  # Makes the operand buffer 1.
            return self._launch(PairTermsKernel(*map(typical, self.root.inputs[0].shape[:2])))
        if isinstance(op, PackRows):
            a, terms = self._accesses(self.root)
            panels = typical(self.root.inputs[1].shape[0])
            return self._launch(PackRowsKernel(*packed_row_axes(self.root), a=a, terms=terms, panels=panels))
        if isinstance(op, Scan):
            return self._scan(op)
        if isinstance(op, MergeRuns):
            row, column = scan_axes(self.root)
            keys, order, *first_rank = self._accesses(self.root)
            kernel = MergeKernel(row, column, keys, op.count, *first_rank, order=order, run=op.run, ways=op.ways)
            return self._launch(kernel)
        if isinstance(op, Sort):
            row, column = scan_axes(self.root)
            keys, *first_rank = self._accesses(self.root)
            return self._launch(SortKernel(row, column, keys, op.count, *first_rank))
        if isinstance(op, SearchSorted):
            element, entry = search_axes(self.root)
            rows, x = self._accesses(self.root)
            return self._launch(SearchKernel(element, entry, rows, x, op.after_equals))
        if isinstance(op, TruePositions):
            _, element = scan_axes(self.root)
            (mask,) = self._accesses(self.root)
            return self._launch(CompactionKernel(element, mask, op.count))
        if isinstance(op, EmbeddingBag):
            bag, row, column, entry, bound = bag_axes(self.root)
            self.builder.checks[0] = self.root.sources[0]
            return self._launch(BagKernel(op, bag, row, column, entry, bound, *self._accesses(self.root)))
        if isinstance(op, GridSample):
            image, channel, sample, coordinate, *space = sampling_axes(self.root)
            x, grid = self._accesses(self.root)
            return self._launch(SamplingKernel(image, channel, sample, coordinate, tuple(space), x, grid, op))
        if isinstance(op, Suppress):
            edges, scores, *limits = self._accesses(self.root)
            return self._launch(SuppressionKernel(tuple(suppression_axes(self.root)), edges, scores, tuple(limits)))
        if isinstance(op, Recurrence):
            return self._recurrence(op)
        if isinstance(op, PackedFusedDepthwise):
            return self._fused_depthwise(op)
        if isinstance(op, WinogradInput):
            return self._winograd_input(op)
        if isinstance(op, WinogradMatMul):
            k = typical(self.root.inputs[1].shape[1]) // FILTER_SIZE**2
            return self._launch(WinogradMatMulKernel(self.root.shape[0], k, op.columns, *self._accesses(self.root)))
        return self.matmul() if self.root in self.fusion.matmuls else self.pointwise(self.root)

    def pointwise(self, node: Node) -> Launch:
        """Build the loop kernel that writes every element of `node` to the output."""
        loops = self.builder.loops
        return self._launch(loop_kernel(loops, self._store(node, loops)))

    def scatter(self, op: Scatter) -> Launch:
        """Build the loop kernel that writes a scatter's updates into the output, which already holds the table."""
        _, updates, *indices = self.root.inputs
        loops = identity(updates.shape)
        self.builder.loops = loops
        positions = self.builder.look_up(self.root, op, indices, loops)
        target = op.table_index(updates.shape, loops, positions)
        store = replace(self._store(updates, loops), offset=flatten(target, self.root.shape))
        kernel = loop_kernel(loops, store, ordered=bool(indices) or _may_overlap(store.offset, loops))
        # Updates that differ along an axis which the table's index has as it is can't land on one element.
        apart = len(list(itertools.takewhile(lambda position: position == 0 or position in target, loops)))
        ordered_rows = maximum(ceil_divide(product(updates.shape[apart:]), maximum(kernel.column.extent, 1)), 1)
        return self._launch(replace(kernel, combine=op.combine, ordered_rows=ordered_rows if kernel.ordered else 1))

    def matmul(self) -> Launch:
        """Build the kernel for the matmul or convolution whose epilogue ends at the root."""
        matmul = self.fusion.matmuls[self.root]
        op = matmul.op
        batch, row, column, k = matmul_axes(matmul)
        a, b, *parameters = self._accesses(matmul)
        is_packed = not isinstance(op, MatMul | PlanarConvolution | WinogradOutput)
        panel_width = typical(matmul.inputs[1].shape[2]) if is_packed else None
        if isinstance(op, PackedConvolution):  # Its batches are groups of channels.
            flat_row = position(row)
            channel = position(batch) * column.extent + position(column)
        else:
            flat_row = position(batch) * row.extent + position(row)
            channel = position(column)
        store = self._store(self.root, (*unflatten(flat_row, self.root.shape[:-1]), channel))
        matmul_fields = (batch, row, column, k, a, b, panel_width, store)
        if isinstance(op, PackedConvolution):
            pixels, taps, input_pixel = window_axes(matmul, op)
            guards = _bounds_guards(input_pixel, matmul.inputs[0].shape)
            if isinstance(op, PackedIntegerConvolution):
                integer_type = IntegerDepthwiseKernel if op.depthwise else IntegerConvolutionKernel
                return self._launch(integer_type(*matmul_fields, pixels, taps, guards, *parameters))
            if op.depthwise:
                steps = (op.windows[-1].stride, op.windows[-1].dilation)
                return self._launch(DepthwiseKernel(*matmul_fields, pixels, taps, guards, steps=steps))
            return self._launch(ConvolutionKernel(*matmul_fields, pixels, taps, guards))
        if isinstance(op, PlanarConvolution):
            return self._launch(PlanarConvolutionKernel(*matmul_fields, *planar_axes(matmul), op.windows))
        if isinstance(op, PairedMatMul):
            return self._launch(PairedMatMulKernel(*matmul_fields, *parameters))
        if isinstance(op, WinogradLine):
            pixel = tuple(winograd_axes(matmul.inputs[0])[:-1])
            return self._launch(WinogradLineKernel(*matmul_fields, pixel=pixel, window=op.window))
        if isinstance(op, WinogradConvolution):
            pixel = tuple(winograd_axes(matmul.inputs[0])[:-1])
            return self._launch(WinogradConvolutionKernel(*matmul_fields, pixel, op.pixels, op.before, op.stride))
        if isinstance(op, WinogradOutput):
            return self._launch(WinogradOutputKernel(*matmul_fields, results=op.pixels, stride=op.stride))
        if isinstance(op, PackedBlockMatMul):
            return self._launch(ScaledBlockMatMulKernel(*matmul_fields, op, *parameters))
        groups = RowBlocks(parameters[-1], matmul.inputs[-1].shape[0]) if isinstance(op, PackedGroupedMatMul) else None
        if scales := matmul.inputs[1].type.scales:
            in_blocks = matmul.inputs[0].type.scales is not None
            kernel = BlockMatMulKernel(*matmul_fields, bits=scales.bits, has_block_activations=in_blocks, groups=groups)
            return self._launch(kernel)
        return self._launch(MatMulKernel(*matmul_fields, groups=groups))

    def _scan(self, op: Scan) -> Launch:
        shape = self.root.shape
        across = Axis("across", shape[-1]) if isinstance(op, ColumnScan) else None
        *outer, length = shape[:-1] if across else shape
        row = Axis("row", product(outer))
        column = Axis("column", length)
        index = (*unflatten(position(row), outer), position(column), *([position(across)] if across else []))
        return self._launch(ScanKernel(row, column, self._store(self.root.inputs[0], index), op.combine, across))

    def _attention(self, op: Attention) -> Launch:
        batch, head, query, key, feature, value_feature = attention_axes(self.root)
        q, k, v, *masks = self._accesses(self.root)
        out_index = [position(axis) for axis in (batch, query, head, value_feature)]
        make_kernel: Callable[..., AttentionKernel] = AttentionKernel
        if isinstance(op, SpanAttention):
            *masks, firsts, lasts = masks
            first_token, query_row, _ = span_rows(self.root)
            out_index[:2] = 0, query_row
            make_kernel = functools.partial(
                SpanAttentionKernel, first_token=first_token, firsts=firsts, lasts=lasts, queries=op.queries
            )
        kernel = make_kernel(
            batch=batch,
            head=head,
            query=query,
            key=key,
            feature=feature,
            value_feature=value_feature,
            q=q,
            k=k,
            v=v,
            mask=masks[0] if masks else None,
            out=Access(0, flatten(out_index, self.root.shape)),
            scale=op.scale,
            causal=op.causal,
            undefined=op.undefined,
        )
        return self._launch(kernel)

    def _paged_attention(self, op: PagedAttention) -> Launch:
        token, head, feature, value_feature, page, kv_head, slot, entry = paged_attention_axes(self.root)
        q, keys, values, positions, starts, table, layer, *optional = self._accesses(self.root)
        self.builder.checks[0] = self.root.sources[0]
        kernel = PagedAttentionKernel(
            token=token,
            head=head,
            feature=feature,
            value_feature=value_feature,
            page=page,
            kv_head=kv_head,
            slot=slot,
            entry=entry,
            q=q,
            keys=keys,
            values=values,
            positions=positions,
            starts=starts,
            table=table,
            layer=layer,
            scale=op.scale,
            window=op.window,
            softcap=op.softcap,
            sinks=optional.pop(0) if op.has_sinks else None,
            slopes=optional.pop(0) if op.has_slopes else None,
            biases=optional.pop(0) if op.has_biases else None,
            bias_entry=bias_entry_axis(self.root),
            partials=optional.pop(0) if isinstance(op, MergedAttention) else None,
        )
        return self._launch(kernel)

    def _library(self) -> Launch:
        windows: Sequence[Window] = getattr(self.root.op, "windows", ())
        axes = axes_of(self.root.shape) if windows else matmul_axes(self.root)[:3]
        result_offset = flatten([position(axis) for axis in axes], [axis.extent for axis in axes])
        result = _strided(Access(0, result_offset), axes)
        operands = [_strided(self._access(operand), operand.strided) for operand in operands_of(self.root)]
        settings = tuple((window.before, window.stride, window.dilation) for window in windows)
        return self._launch(LibraryKernel((result, *operands), settings))

    def _recurrence(self, op: Recurrence) -> Launch:
        time, row = recurrence_axes(self.root)
        _, features, panel_width = self.root.inputs[1].shape

        def row_start(access: Access) -> Access:
            inner_axes = axes_in(access.offset) - {time, row}
            return replace(access, offset=substitute(access.offset, dict.fromkeys(inner_axes, 0)))

        inputs, weights, bias, initial, *decoding = map(row_start, self._accesses(self.root))
        kernel = RecurrenceKernel(
            time=time,
            row=row,
            cell=op.cell,
            gate_order=op.gate_order or tuple(range(op.cell.gates)),
            features=features,
            inputs=inputs,
            weights=weights,
            bias=bias,
            initial=initial,
            panel_width=typical(panel_width),
            decoding=tuple(decoding),
        )
        return self._launch(kernel)

    def _fused_depthwise(self, op: PackedFusedDepthwise) -> Launch:
        *pixel, k = image_axes(self.root.inputs[0])
        x, weights, filters, *parameters = self._accesses(self.root)
        kernel = FusedDepthwiseKernel(
            op=op,
            pixel=tuple(pixel),
            k=k,
            column=Axis("column", op.columns),
            x=x,
            weights=weights,
            filters=filters,
            panel_width=typical(self.root.inputs[1].shape[2]),
            parameters=tuple(parameters),
        )
        return self._launch(kernel)

    def _winograd_input(self, op: WinogradInput) -> Launch:
        *pixel, channel = image_axes(self.root.inputs[0])
        (x,) = self._accesses(self.root)
        kernel = WinogradInputKernel(
            pixel=tuple(pixel),
            channel=channel,
            x=x,
            results=op.pixels,
            before=op.before,
            stride=op.stride,
            by_patch=op.by_patch,
        )
        return self._launch(kernel)

    def _launch(self, kernel: Kernel) -> Launch:
        """Bind `kernel` to the buffers, sources and checks that were collected while it was built."""
        # Views and constants are shared between layers, and would bring in the sources of all of them.
        nodes = (*self.builder.fused_nodes, self.root)
        computing = [node for node in nodes if not isinstance(node.op, ViewOp | Full | Iota)] or [self.root]
        return Launch(
            kernel=kernel,
            buffers=tuple(self.builder.buffers),
            sources=merged_sources(computing),
            checks=self.builder.checks,
            title=title_of(computing),
        )

    def _accesses(self, node: Node) -> list[Access]:
        """Locate each operand of `node`, which is one of `DEDICATED_OPERATORS`, in the kernel's buffers."""
        return [self._access(operand) for operand in operands_of(node)]

    def _access(self, operand: Operand) -> Access:
        """Locate an operand in its own buffer if it is stored, and otherwise in the buffer that it is a view of."""
        if operand.node in self.fusion.stored:
            return Access(self.builder.buffer(operand.node), flatten(operand.index, operand.node.shape))
        offset = operand.offset_in_base()
        assert offset is not None
        return Access(self.builder.buffer(operand.node.base), offset)

    def _store(self, node: Node, index: Index) -> Store:
        """Build the store that computes `node` at `index` and writes it to the matching element of the output."""
        value = self.builder.value(node, index)
        if self.destination:
            offset = flatten(self.destination.view.source_index(index), self.destination.node.shape)
        else:
            offset = flatten(index, node.shape)
        return Store(Body(self.builder.terms), value, offset)


def _bounds_guards(index: Index, shape: Shape) -> Guards:
    """Build the guards that `index` lies within the leading axes of `shape`, except those that always hold."""
    guards: list[Size] = []
    for coordinate, extent in zip(index, shape, strict=False):
        guards += [coordinate, extent - 1 - coordinate]
    return tuple(guard for guard in guards if not at_least(guard, 0))


def _strided(access: Access, axes: Sequence[Axis]) -> StridedTensor:
    """Convert an access that has a constant stride along each of `axes` to a shape, strides and a start offset."""
    strides = tuple(stride_along(access.offset, axis) or 0 for axis in axes)
    start = substitute(access.offset, dict.fromkeys(axes, 0))
    return StridedTensor(buffer=access.buffer, shape=tuple(axis.extent for axis in axes), strides=strides, offset=start)


def _may_overlap(offset: Size, loops: Index) -> bool:
    """Whether a strided store at `offset` may write one element twice, as one through `as_strided` can."""
    strides = {axis: stride_along(offset, axis) for axis in axes_in(*loops)}
    return may_self_overlap(
        (typical(stride), typical(axis.extent)) for axis, stride in strides.items() if stride is not None
    )
