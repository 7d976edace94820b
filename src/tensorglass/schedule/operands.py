"""The loop axes of each operator that has a dedicated kernel, and the layouts in which it can read its operands."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.ir.bags import EmbeddingBag
from tensorglass.ir.blocks import QuantizeBlockActivations, QuantizeBlocks
from tensorglass.ir.convolution import PackedConvolution, PlanarConvolution
from tensorglass.ir.fused_depthwise import PackedFusedDepthwise
from tensorglass.ir.graph import Node
from tensorglass.ir.grouped import PackedGroupedMatMul
from tensorglass.ir.indexing import Index, along, axes_of, flatten, unflatten
from tensorglass.ir.library import LibraryConvolution, LibraryMatMul, MergeRuns
from tensorglass.ir.operators import Attention, MatMul, PackedMatMul, Sort, ViewOp
from tensorglass.ir.paging import MergedAttention, PagedAttention
from tensorglass.ir.pairing import PackRows, PairedMatMul, PairTerms
from tensorglass.ir.quantization import PackedBlockMatMul, PackedIntegerConvolution, PanelSums
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.searching import SearchSorted, TruePositions
from tensorglass.ir.sizes import Axis, Size, at_least, product, stride_along
from tensorglass.ir.spans import SpanAttention
from tensorglass.ir.suppression import Suppress
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import WinogradConvolution, WinogradInput, WinogradLine, WinogradMatMul, WinogradOutput

# The operators that take a fused epilogue.
MATMUL_OPERATORS = (
    MatMul,
    PackedMatMul,
    PackedConvolution,
    PlanarConvolution,
    WinogradOutput,
    WinogradLine,
    WinogradConvolution,
)
LIBRARY_OPERATORS = (LibraryMatMul, LibraryConvolution)
# The operators that have a dedicated kernel, which reads its operands from memory. None is fused into a loop kernel.
DEDICATED_OPERATORS = (
    *MATMUL_OPERATORS,
    Attention,
    Sort,
    SearchSorted,
    TruePositions,
    EmbeddingBag,
    Suppress,
    GridSample,
    Recurrence,
    PackedFusedDepthwise,
    WinogradInput,
    WinogradMatMul,
    PagedAttention,
    QuantizeBlocks,
    QuantizeBlockActivations,
    PanelSums,
    PackRows,
    PairTerms,
    *LIBRARY_OPERATORS,
)


@dataclass(frozen=True)
class Operand:
    """A dedicated kernel's read of `node` at `index`, with the kernel's requirements on the memory layout."""

    node: Node
    index: Index
    # The kernel needs a constant stride along each of these axes.
    strided: Sequence[Axis] = ()
    # The kernel loads vectors along one of these axes, whose stride must be among `dense_strides`.
    dense: Sequence[Axis] = ()
    dense_strides: Sequence[int] = (1,)
    # Whether no stride along `strided` may be negative.
    nonnegative_strides: bool = False

    def offset_in_base(self) -> Size | None:
        """Return the operand's offset in the buffer that it is a view of, or None if that layout needs a copy."""
        node = self.node
        base_index = node.op.source_index(self.index) if isinstance(node.op, ViewOp) else self.index
        offset = flatten(base_index, node.base.shape)
        for axis in self.strided:
            stride = stride_along(offset, axis)
            if stride is None or (self.nonnegative_strides and not at_least(stride, 0)):
                return None
        is_dense = (axis.extent == 1 or stride_along(offset, axis) in self.dense_strides for axis in self.dense)
        return offset if not self.dense or any(is_dense) else None


def position(axis: Axis) -> Size:
    """Return the index expression for the current position along `axis`, which is 0 if its extent is 1."""
    return along(axis.text, axis.extent)


def matmul_axes(node: Node) -> tuple[Axis, Axis, Axis, Axis]:
    """Return the batch, row (M), column (N) and reduction (K) axes of a matmul or a convolution.

    If all batches share one right operand, they are flattened into the rows. A convolution's batches are its groups.
    """
    op = node.op
    if isinstance(op, WinogradOutput):
        return _gemm_axes(batches=1, rows=product(node.shape[:-1]), columns=node.shape[-1], k=1)
    if isinstance(op, PlanarConvolution):
        batch_rank = max(2, node.rank - 2)
        rows = product(node.shape[batch_rank:-1])
        k = product(node.inputs[1].shape[1:-1])
        return _gemm_axes(product(node.shape[:batch_rank]), rows, columns=node.shape[-1], k=k)
    if isinstance(op, PairedMatMul):
        return _gemm_axes(batches=1, rows=product(op.rows), columns=op.columns, k=node.inputs[1].shape[1])
    a = node.inputs[0]
    if isinstance(op, WinogradLine | WinogradConvolution):
        return _gemm_axes(batches=1, rows=product(node.shape[:-1]), columns=op.columns, k=a.shape[-1])
    if isinstance(op, PackedConvolution):
        return _gemm_axes(op.groups, rows=product(node.shape[:-1]), columns=op.columns, k=a.shape[-1] // op.groups)
    batch_rank = a.rank - 2 if _is_batched(node) else 0
    batches = product(a.shape[:batch_rank])
    return _gemm_axes(batches, rows=product(a.shape[batch_rank:-1]), columns=node.shape[-1], k=a.shape[-1])


def _is_batched(node: Node) -> bool:
    """Tell whether each batch of a matmul has a right operand of its own."""
    if isinstance(node.op, PackedMatMul):
        return node.op.batched
    return isinstance(node.op, MatMul | LibraryMatMul) and node.inputs[1].rank > 2


def _gemm_axes(batches: Size, rows: Size, columns: Size, k: Size) -> tuple[Axis, Axis, Axis, Axis]:
    return Axis("batch", batches), Axis("row", rows), Axis("column", columns), Axis("depth", k)


def window_axes(node: Node, op: PackedConvolution) -> tuple[tuple[Axis, ...], tuple[Axis, ...], Index]:
    """Return a convolution's output pixel axes (batch first), its filter tap axes, and the input pixel they select."""
    pixels = tuple(Axis(f"pixel{n}", extent) for n, extent in enumerate(node.shape[:-1]))
    taps = tuple(Axis(f"tap{n}", window.taps) for n, window in enumerate(op.windows))
    input_pixel = [position(pixels[0])]
    for window, pixel, tap in zip(op.windows, pixels[1:], taps, strict=True):
        input_pixel.append(window.position(position(pixel), position(tap)))
    return pixels, taps, tuple(input_pixel)


def attention_axes(node: Node) -> list[Axis]:
    """Return the loop axes of an attention, in the order of `AttentionKernel`'s fields."""
    q, k, v = node.inputs[:3]
    names = ("batch", "head", "query", "key", "feature", "value_feature")
    if isinstance(op := node.op, SpanAttention):
        return _named_axes(names, (*node.inputs[-1].shape, q.shape[1], op.longest, op.longest, k.shape[3], v.shape[3]))
    return _named_axes(names, (*q.shape[:3], *k.shape[2:], v.shape[3]))


def span_rows(node: Node) -> tuple[Axis, Size, Size]:
    """Return the axis of a span attention's first token, and the rows that hold the current query and key."""
    assert isinstance(node.op, SpanAttention)
    sequence, _, query, key, _, _ = attention_axes(node)
    first_token = Axis("first_token", node.inputs[1].shape[2])
    query_row = first_token.expr + position(query) if node.op.queries == "all" else position(sequence)
    return first_token, query_row, first_token.expr + position(key)


def paged_attention_axes(node: Node) -> list[Axis]:
    """Return the loop axes of a paged attention, in the order of `PagedAttentionKernel`'s fields."""
    q, _, values, _, _, table, *_ = node.inputs
    names = ("token", "head", "feature", "value_feature", "page", "cache_head", "slot", "entry")
    return _named_axes(names, (*q.shape, values.shape[3], *values.shape[:3], *table.shape))


def bias_entry_axis(node: Node) -> Axis | None:
    """Return the axis over one head's biases by distance, if a paged attention has those."""
    assert isinstance(node.op, PagedAttention)
    if not node.op.has_biases:
        return None
    biases = node.inputs[7 + node.op.head_operands]
    return Axis("bias_entry", biases.shape[1])


def scan_axes(node: Node) -> tuple[Axis, Axis]:
    """Return the row and column axes of an operator that works row by row, with the leading axes flattened."""
    return Axis("row", product(node.shape[:-1])), Axis("column", node.inputs[0].shape[-1])


def search_axes(node: Node) -> list[Axis]:
    """Return the axes of a search, in the order of `SearchKernel`'s fields."""
    return _named_axes(("element", "entry"), (node.type.count, node.inputs[0].shape[-1]))


def bag_axes(node: Node) -> list[Axis]:
    """Return the axes of an embedding bag, in the order of `BagKernel`'s fields."""
    table, indices, bounds = node.inputs[:3]
    extents = (node.shape[0], *table.shape, *indices.shape, *bounds.shape)
    return _named_axes(("bag", "row", "column", "entry", "bound"), extents)


def packed_row_axes(node: Node) -> tuple[Axis, Axis]:
    """Return the row and reduction axes of the matrix that a `PackRows` packs."""
    *rows, k = node.inputs[0].shape
    return Axis("row", product(rows)), Axis("depth", k)


def suppression_axes(node: Node) -> list[Axis]:
    """Return the axes of a non-maximum suppression's scores, and the axis of a box's four edges."""
    return _named_axes(("image", "category", "box", "edge"), (*node.inputs[1].shape, 4))


def sampling_axes(node: Node) -> list[Axis]:
    """Return the axes of a grid sampling: the image, the channel, the sample, the coordinate, and those of space."""
    x, grid = node.inputs
    names = ("image", "channel", "sample", "coordinate", *(f"space{n}" for n in range(x.rank - 2)))
    return _named_axes(names, (*x.shape[:2], product(grid.shape[1:-1]), grid.shape[-1], *x.shape[2:]))


def image_axes(x: Node) -> list[Axis]:
    """Return the four axes of a channels-last (NHWC) batch of images."""
    return _named_axes(("image", "y", "x", "channel"), x.shape)


def planar_axes(node: Node) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Return the axes of a planar convolution's input, and those of its weights."""
    x, w = node.inputs
    x_axes = tuple(Axis(f"input{n}", extent) for n, extent in enumerate(x.shape))
    return x_axes, tuple(Axis(f"weight{n}", extent) for n, extent in enumerate(w.shape))


def winograd_axes(x: Node) -> list[Axis]:
    """Return the axes of a channels-last batch of sequences or images, of which the last is a matmul's K."""
    return _named_axes(("image", "y", "x", "depth")[-x.rank :], x.shape)


def recurrence_axes(node: Node) -> tuple[Axis, Axis]:
    """Return a recurrent layer's time axis, and its row axis, which runs over the batch's sequences."""
    return Axis("time", node.shape[0]), Axis("row", node.shape[1])


def _named_axes(names: Sequence[str], extents: Sequence[Size]) -> list[Axis]:
    return [Axis(name, extent) for name, extent in zip(names, extents, strict=True)]


def operands_of(node: Node) -> list[Operand]:
    """List the operands that the kernel for `node`, one of `DEDICATED_OPERATORS`, reads from memory.

    The bias of one of `MATMUL_OPERATORS` is not among them, since the epilogue adds it.
    """
    op = node.op
    if isinstance(op, LIBRARY_OPERATORS):
        return _library_operands(node)
    if isinstance(op, Recurrence):
        return _recurrence_operands(node)
    if isinstance(op, Sort):
        return _sort_operands(node)
    if isinstance(op, SearchSorted):
        return _search_operands(node)
    if isinstance(op, TruePositions):
        _, element = scan_axes(node)
        return [Operand(node.inputs[0], (position(element),), strided=[element], dense=[element])]
    if isinstance(op, EmbeddingBag):
        return _bag_operands(node)
    if isinstance(op, QuantizeBlockActivations):
        row, column = scan_axes(node)
        index = (*unflatten(position(row), node.shape[:-1]), position(column))
        return [Operand(node.inputs[0], index, strided=[column], dense=[column])]
    if isinstance(op, Attention):
        return _attention_operands(node)
    if isinstance(op, PagedAttention):
        return _paged_attention_operands(node)
    if isinstance(op, GridSample):
        x, grid = node.inputs
        image, channel, sample, coordinate, *space = sampling_axes(node)
        dense = [channel] if op.channels_last else []
        index = _index_along((image, channel, *space))
        pixels = Operand(x, index, strided=[channel, *space], dense=dense, nonnegative_strides=True)
        point = (position(image), *unflatten(position(sample), grid.shape[1:-1]), position(coordinate))
        return [pixels, Operand(grid, point)]
    if isinstance(op, Suppress):
        edges, scores, *limits = node.inputs
        image, category, box, edge = suppression_axes(node)
        by_box = Operand(scores, _index_along((image, category, box)), strided=[box], dense=[box])
        return [Operand(edges, _index_along((image, box, edge))), by_box, *(Operand(x, ()) for x in limits)]
    if isinstance(op, PackRows):
        a, terms = node.inputs
        row, k = packed_row_axes(node)
        index = (*unflatten(position(row), a.shape[:-1]), position(k))
        return [Operand(a, index, strided=[row, k], dense=[k]), _dense_tensor(terms)]
    if isinstance(op, PairedMatMul | WinogradMatMul):
        return [_dense_tensor(x) for x in node.inputs[:3]]
    if isinstance(op, QuantizeBlocks | PanelSums | PairTerms):
        return [_dense_tensor(node.inputs[0])]
    if isinstance(op, WinogradLine | WinogradConvolution):
        x, panels = node.inputs
        axes = winograd_axes(x)
        return [Operand(x, _index_along(axes), strided=axes[-1:], dense=axes[-1:]), _dense_tensor(panels)]
    if isinstance(op, PlanarConvolution):
        return _planar_operands(node)
    if isinstance(op, PackedFusedDepthwise):
        return _fused_depthwise_operands(node)
    if isinstance(op, WinogradInput):
        axes = image_axes(node.inputs[0])
        return [Operand(node.inputs[0], _index_along(axes), strided=axes[-1:], dense=axes[-1:])]
    if isinstance(op, WinogradOutput):
        return [Operand(node.inputs[0], (0, 0))] * 2  # The one input fills both `a` and `b`.
    return [*_matmul_operands(node), *map(_dense_tensor, _kernel_parameters(node))]


def _sort_operands(node: Node) -> list[Operand]:
    with_columns = 2 if isinstance(node.op, MergeRuns) else 1
    row, column = scan_axes(node)
    outer = unflatten(position(row), node.shape[:-1])
    rows = [
        Operand(x, (*outer, position(column)), strided=[column], dense=[column]) for x in node.inputs[:with_columns]
    ]
    return [*rows, *(Operand(x, outer) for x in node.inputs[with_columns:])]


def _search_operands(node: Node) -> list[Operand]:
    rows, x = node.inputs
    element, entry = search_axes(node)
    index = unflatten(position(element), x.shape)
    return [
        Operand(rows, (*index[: rows.rank - 1], position(entry)), strided=[entry], dense=[entry]),
        Operand(x, index, strided=[element], dense=[element]),
    ]


def _bag_operands(node: Node) -> list[Operand]:
    table, indices, bounds, *weights = node.inputs
    _, row, column, entry, bound = bag_axes(node)
    return [
        Operand(table, _index_along((row, column)), strided=[column], dense=[column]),
        Operand(indices, (position(entry),)),
        Operand(bounds, (position(bound),)),
        *(Operand(x, (position(entry),)) for x in weights),
    ]


def _dense_tensor(x: Node) -> Operand:
    """Describe an operand that a pass has laid out densely, and that the kernel locates by its start."""
    return Operand(x, (0,) * x.rank)


def _kernel_parameters(node: Node) -> tuple[Node, ...]:
    """Give what a matmul's kernel reads besides its two factors: quantization parameters, row blocks or pair terms."""
    if isinstance(node.op, PairedMatMul):
        return node.inputs[2:3]
    has_parameters = isinstance(node.op, PackedIntegerConvolution | PackedBlockMatMul | PackedGroupedMatMul)
    return node.inputs[2:] if has_parameters else ()


def bias_of(node: Node) -> tuple[Node, ...]:
    """Give the bias of one of `MATMUL_OPERATORS`, which its epilogue adds, or nothing if it has none."""
    return node.inputs[2 + len(_kernel_parameters(node)) :]


def _index_along(axes: Sequence[Axis]) -> Index:
    return tuple(position(axis) for axis in axes)


def _matmul_operands(node: Node) -> list[Operand]:
    """List the left and right operands of a matmul or a convolution. Packed weights are located by their start."""
    op = node.op
    a, b = node.inputs[:2]
    batch, row, column, k = matmul_axes(node)
    packed_weights = Operand(b, (0,) * b.rank)
    if isinstance(op, PackedConvolution):
        _, _, input_pixel = window_axes(node, op)
        channel = position(batch) * k.extent + position(k)
        return [Operand(a, (*input_pixel, channel), strided=[k], dense=[k]), packed_weights]
    if _is_batched(node):
        batch_index = unflatten(position(batch), a.shape[:-2])
        row_index = (*batch_index, position(row))
    else:
        batch_index = ()
        row_index = unflatten(position(row), a.shape[:-1])
    is_read_by_words = a.dtype is DType.BF16  # The microkernel loads two neighbours along K at once.
    left = Operand(a, (*row_index, position(k)), strided=[k], dense=[k] if is_read_by_words else [])
    if isinstance(op, PackedMatMul):
        return [left, packed_weights]
    right = Operand(b, (*batch_index, position(k), position(column)), strided=[k, column], dense=[k, column])
    return [left, right]


def _planar_operands(node: Node) -> list[Operand]:
    """List the input of a planar convolution, whose rows are contiguous, and its weights."""
    x, w = node.inputs
    x_axes, w_axes = planar_axes(node)
    return [
        Operand(x, _index_along(x_axes), strided=x_axes[-1:], dense=x_axes[-1:]),
        Operand(w, _index_along(w_axes), strided=w_axes[1:-1]),
    ]


def _fused_depthwise_operands(node: Node) -> list[Operand]:
    """List the operands of a fused depthwise convolution. Its input may have any layout along K."""
    x, weights, filters, *parameters = node.inputs
    *pixel, k = image_axes(x)
    column = Axis("column", node.shape[-1])
    return [
        Operand(x, _index_along((*pixel, k)), strided=pixel, nonnegative_strides=True),
        _dense_tensor(weights),
        _dense_tensor(filters),
        *(Operand(y, (position(column),), dense=[column], dense_strides=(0, 1)) for y in parameters),
    ]


def _library_operands(node: Node) -> list[Operand]:
    """List the operands of a vendor library's matmul or convolution, each of which must be a plain strided tensor."""

    def whole_tensor(x: Node) -> Operand:
        axes = axes_of(x.shape)
        return Operand(x, _index_along(axes), strided=axes, dense=axes[-1:], nonnegative_strides=True)

    if isinstance(node.op, LibraryConvolution):
        return [whole_tensor(x) for x in node.inputs]
    a, b, *bias = node.inputs
    batch, row, column, k = matmul_axes(node)
    a_index = (*unflatten(position(batch) * row.extent + position(row), a.shape[:-1]), position(k))
    b_index = (*unflatten(position(batch), b.shape[:-2]), position(k), position(column))
    return [
        Operand(a, a_index, strided=[batch, row, k], dense=[row, k], nonnegative_strides=True),
        Operand(b, b_index, strided=[batch, k, column], dense=[k, column], nonnegative_strides=True),
        *map(whole_tensor, bias),
    ]


def _recurrence_operands(node: Node) -> list[Operand]:
    time, sequence = map(position, recurrence_axes(node))
    inputs, weights, bias, initial, *decoding = node.inputs

    def contiguous_row(x: Node, *outer: Size) -> Operand:
        column = Axis("column", x.shape[-1])
        return Operand(x, (*outer, position(column)), strided=[column], dense=[column])

    return [
        contiguous_row(inputs, time, sequence),
        Operand(weights, (0, 0, 0)),
        contiguous_row(bias),
        contiguous_row(initial, sequence),
        *map(contiguous_row, decoding),
    ]


def _attention_operands(node: Node) -> list[Operand]:
    """List the queries, keys, values and optional mask of an attention. The mask may be broadcast over the queries."""
    batch, head, query, key, feature, value_feature = attention_axes(node)
    q, k, v, *masks = node.inputs
    entry = position(batch)
    rows = {query: position(query), key: position(key)}
    spans = []
    if isinstance(node.op, SpanAttention):
        spans = [Operand(x, (entry,)) for x in masks[-2:]]
        masks = masks[:-2]
        entry = 0
        _, rows[query], rows[key] = span_rows(node)

    def matrix(x: Node, outer: Axis, inner: Axis, dense: Sequence[Axis] = ()) -> Operand:
        return Operand(x, (entry, position(head), rows[outer], position(inner)), strided=[outer, inner], dense=dense)

    operands = [matrix(q, query, feature, dense=[feature]), matrix(k, key, feature), matrix(v, key, value_feature)]
    for mask in masks:
        index = _index_along((batch, head, key, query))
        operands.append(Operand(mask, index, strided=[key, query], dense=[query], dense_strides=(0, 1)))
    return operands + spans


def _paged_attention_operands(node: Node) -> list[Operand]:
    """List the operands of a paged attention, each of which must be contiguous along its last axis."""
    token, head, feature, value_feature, page, kv_head, slot, entry = paged_attention_axes(node)
    q, keys, values, positions, starts, table, layer, *optional = node.inputs
    assert isinstance(node.op, PagedAttention)
    bias_entry = bias_entry_axis(node)

    def tensor(x: Node, *axes: Axis) -> Operand:
        return Operand(x, _index_along(axes), strided=axes, dense=axes[-1:])

    return [
        tensor(q, token, head, feature),
        tensor(keys, page, kv_head, feature, slot),
        tensor(values, page, kv_head, slot, value_feature),
        tensor(positions, token),
        tensor(starts, token),
        tensor(table, entry),
        tensor(layer),
        *(tensor(x, head) for x in optional[: node.op.head_operands]),
        *([] if bias_entry is None else [tensor(optional[node.op.head_operands], head, bias_entry)]),
        *([_dense_tensor(optional[-1])] if isinstance(node.op, MergedAttention) else []),
    ]
