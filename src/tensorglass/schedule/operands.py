"""How the operators that have kernels of their own read their operands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorglass.ir.blocks import QuantizeBlocks
from tensorglass.ir.convolution import PackedConvolution
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, along, axes_of, flatten, unflatten
from tensorglass.ir.library import LibraryConvolution, LibraryMatMul
from tensorglass.ir.operators import Attention, MatMul, PackedMatMul, Scan, Sort, ViewOp
from tensorglass.ir.paging import PagedAttention
from tensorglass.ir.recurrence import Recurrence
from tensorglass.ir.sizes import Axis, Size, at_least, product, stride_along
from tensorglass.ir.winograd import WinogradInput, WinogradOutput

# These take an epilogue.
PRODUCTS = (MatMul, PackedMatMul, PackedConvolution, WinogradOutput)
LIBRARY_OPERATORS = (LibraryMatMul, LibraryConvolution)
WHOLE_OPERATORS = (
    *PRODUCTS,
    Attention,
    Scan,
    Sort,
    Recurrence,
    WinogradInput,
    PagedAttention,
    QuantizeBlocks,
    *LIBRARY_OPERATORS,
)


@dataclass(frozen=True)
class Operand:
    """`node` is read at `index`. The kernel steps along each axis of `even` by one stride, and loads vectors
    along one of the axes of `dense`, whose stride must be among `dense_strides`."""

    node: Node
    index: Index
    even: Sequence[Axis] = ()
    dense: Sequence[Axis] = ()
    dense_strides: Sequence[int] = (1,)
    forwards: bool = False  # Whether no stride may be negative.

    def offset_in_base(self) -> Size | None:
        """The offset in the buffer under a view, or None if the kernel can't read it there and needs a copy."""
        node = self.node
        offset = flatten(
            node.op.source_index(self.index) if isinstance(node.op, ViewOp) else self.index, node.base.shape
        )
        strides = (stride_along(offset, axis) for axis in self.even)
        even = all(x is not None and (not self.forwards or at_least(x, 0)) for x in strides)
        dense = not self.dense or any(
            a.extent == 1 or stride_along(offset, a) in self.dense_strides for a in self.dense
        )
        return offset if even and dense else None


def position(axis: Axis) -> Size:
    return along(axis.text, axis.extent)


def matmul_axes(node: Node) -> tuple[Axis, Axis, Axis, Axis]:
    """Batch, row, column and depth. With one right operand for all, the whole batch is just more rows."""
    if isinstance(node.op, WinogradOutput):
        return Axis("batch", 1), Axis("row", product(node.shape[:-1])), Axis("column", node.shape[-1]), Axis("depth", 1)
    a, b = node.inputs[:2]
    if isinstance(op := node.op, PackedConvolution):
        rows, depth = product(node.shape[:-1]), a.shape[-1] // op.groups
        return Axis("batch", op.groups), Axis("row", rows), Axis("column", op.columns), Axis("depth", depth)
    batched = a.rank - 2 if isinstance(node.op, MatMul | LibraryMatMul) and b.rank > 2 else 0
    batch, row = Axis("batch", product(a.shape[:batched])), Axis("row", product(a.shape[batched:-1]))
    return batch, row, Axis("column", node.shape[-1]), Axis("depth", a.shape[-1])


def window_axes(node: Node, op: PackedConvolution) -> tuple[tuple[Axis, ...], tuple[Axis, ...], Index]:
    """The axes of the result's pixels and of the taps, and the pixel of the input at which they meet."""
    pixels = tuple(Axis(f"pixel{n}", extent) for n, extent in enumerate(node.shape[:-1]))
    taps = tuple(Axis(f"tap{n}", slide.taps) for n, slide in enumerate(op.windows))
    moves = zip(op.windows, pixels[1:], taps, strict=True)
    return pixels, taps, (position(pixels[0]), *(slide.position(position(p), position(t)) for slide, p, t in moves))


def attention_axes(node: Node) -> list[Axis]:
    q, k, v = node.inputs[:3]
    names = ("batch", "head", "query", "key", "feature", "value_feature")
    return [Axis(*pair) for pair in zip(names, (*q.shape[:3], *k.shape[2:], v.shape[3]), strict=True)]


def paged_attention_axes(node: Node) -> list[Axis]:
    q, _, values, *_, table, _ = node.inputs
    names = ("token", "head", "feature", "value_feature", "page", "cache_head", "slot", "entry")
    return [
        Axis(*pair) for pair in zip(names, (*q.shape, values.shape[3], *values.shape[:3], *table.shape), strict=True)
    ]


def scan_axes(node: Node) -> tuple[Axis, Axis]:
    return Axis("row", product(node.shape[:-1])), Axis("column", node.inputs[0].shape[-1])


def image_axes(x: Node) -> list[Axis]:
    return [Axis(*pair) for pair in zip(("image", "y", "x", "channel"), x.shape, strict=True)]


def recurrence_axes(node: Node) -> tuple[Axis, Axis]:
    return Axis("time", node.shape[0]), Axis("row", node.shape[1])


def operands_of(node: Node) -> list[Operand]:
    """What one of `WHOLE_OPERATORS` reads itself. A matmul's bias is left to its epilogue."""
    if isinstance(node.op, LIBRARY_OPERATORS):
        return _library_operands(node)
    if isinstance(node.op, Recurrence):
        (time, sequence), (inputs, weights, bias, initial) = map(position, recurrence_axes(node)), node.inputs
        packed = Operand(weights, (0, 0, 0))
        return [_dense_rows(inputs, time, sequence), packed, _dense_rows(bias), _dense_rows(initial, sequence)]
    if isinstance(node.op, Scan | Sort):
        row, column = scan_axes(node)
        return [Operand(node.inputs[0], (*unflatten(position(row), node.shape[:-1]), position(column)))]
    if isinstance(node.op, Attention):
        return _attention_operands(node)
    if isinstance(node.op, PagedAttention):
        token, head, feature, value_feature, page, cache_head, slot, entry = paged_attention_axes(node)
        arrays = (token, head, feature), (page, cache_head, feature, slot), (page, cache_head, slot, value_feature)
        pairs = zip(node.inputs, (*arrays, (token,), (token,), (entry,), ()), strict=True)
        return [Operand(x, tuple(map(position, axes)), axes, axes[-1:]) for x, axes in pairs]
    if isinstance(node.op, QuantizeBlocks):
        return [Operand(node.inputs[0], (0, 0, 0))]
    if isinstance(node.op, WinogradInput):
        axes = image_axes(node.inputs[0])
        return [Operand(node.inputs[0], tuple(map(position, axes)), axes[-1:], axes[-1:])]
    if isinstance(node.op, WinogradOutput):
        return [Operand(node.inputs[0], (0, 0))] * 2
    a, b = node.inputs[:2]
    batch, row, column, depth = matmul_axes(node)
    if isinstance(node.op, PackedConvolution):
        index = (*window_axes(node, node.op)[2], position(batch) * depth.extent + position(depth))
        return [Operand(a, index, [depth], [depth]), Operand(b, (0,) * b.rank)]
    if isinstance(node.op, MatMul) and b.rank > 2:
        batches = unflatten(position(batch), b.shape[:-2])
        rows = (*batches, position(row))
    else:
        batches, rows = (), unflatten(position(row), a.shape[:-1])
    left = Operand(a, (*rows, position(depth)), [depth])
    if isinstance(node.op, PackedMatMul):
        return [left, Operand(b, (0,) * b.rank)]
    return [left, Operand(b, (*batches, position(depth), position(column)), [depth, column], [depth, column])]


def _library_operands(node: Node) -> list[Operand]:
    def whole(x: Node) -> Operand:
        axes = axes_of(x.shape)
        return Operand(x, tuple(map(position, axes)), axes, axes[-1:], forwards=True)

    if isinstance(node.op, LibraryConvolution):
        return [*map(whole, node.inputs)]
    (a, b, *bias), (batch, row, column, depth) = node.inputs, matmul_axes(node)
    rows = unflatten(position(batch) * row.extent + position(row), a.shape[:-1])
    batches = unflatten(position(batch), b.shape[:-2])
    return [
        Operand(a, (*rows, position(depth)), [batch, row, depth], [row, depth], forwards=True),
        Operand(
            b, (*batches, position(depth), position(column)), [batch, depth, column], [depth, column], forwards=True
        ),
        *map(whole, bias),
    ]


def _dense_rows(x: Node, *outer: Size) -> Operand:
    column = Axis("column", x.shape[-1])
    return Operand(x, (*outer, position(column)), [column], [column])


def _attention_operands(node: Node) -> list[Operand]:
    batch, head, query, key, feature, value_feature = attention_axes(node)
    q, k, v, *mask = node.inputs

    def read(x: Node, outer: Axis, inner: Axis, *dense: Axis) -> Operand:
        return Operand(x, tuple(map(position, (batch, head, outer, inner))), [outer, inner], dense)

    operands = [read(q, query, feature, feature), read(k, key, feature), read(v, key, value_feature)]
    return operands + [replace(read(x, key, query, query), dense_strides=(0, 1)) for x in mask]
