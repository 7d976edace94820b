"""The kernels that multiply blocks: attention, and a short matmul with its epilogue."""

import math

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, add_product, reduce
from tensorglass.backends.cuda.kernels.elements import Elements, Lanes, Scope
from tensorglass.backends.cuda.kernels.writer import F32, Integer, Value, Writer, block_size
from tensorglass.ir.sizes import Axis, Size, ceil_divide, product
from tensorglass.schedule.kernels import Access, AttentionKernel, MatMulKernel
from tensorglass.schedule.terms import Accumulator

# The least that `tl.dot` takes along each side.
MIN_SIDE = 16

Span = tuple[Integer, Value | None]


def _load(w: Writer, access: Access, spans: dict[Axis, Span], shape: tuple[int, int]) -> Value:
    x = w.load(
        access.buffer,
        w.size(access.offset, {axis: at for axis, (at, _) in spans.items()}),
        *(mask for _, mask in spans.values()),
    )
    return w.let(f"tl.broadcast_to({x}, {shape})", x.dtype)


def emit_matmul(w: Writer, kernel: MatMulKernel) -> Size:
    height, width, depth = (block_size(x.extent, 32, MIN_SIDE) for x in (kernel.row, kernel.column, kernel.k))
    counts = kernel.batch.extent, ceil_divide(kernel.row.extent, height), ceil_divide(kernel.column.extent, width)
    batch, row_block, column_block = w.split_task(*counts)
    rows = w.span(row_block, height, 0, kernel.row.extent, height)
    columns = w.span(column_block, width, 1, kernel.column.extent, width)
    sums, own = w.block(0, F32, {0: height, 1: width}), {kernel.batch: (batch, None)}
    with w.loop(w.size(kernel.k.extent), depth) as first:
        down, across = (w.span(first, depth, dimension, kernel.k.extent) for dimension in (0, 1))
        a = _load(w, kernel.a, {**own, kernel.row: rows, kernel.k: across}, (height, depth))
        b = _load(w, kernel.b, {**own, kernel.k: down, kernel.column: columns}, (depth, width))
        w.assign(sums, add_product(w, sums, a, b))
    store, axes = kernel.store, {kernel.batch: Lanes(batch), kernel.row: Lanes(*rows), kernel.column: Lanes(*columns)}
    scope = Scope(w.lines, axes, values={n: sums for n, term in enumerate(store.body) if isinstance(term, Accumulator)})
    elements = Elements(w, store, [])
    w.store(
        elements.size(store.offset, scope), elements.value(store.value, scope), (height, width), rows[1], columns[1]
    )
    return product(counts)


def emit_attention(w: Writer, kernel: AttentionKernel) -> Size:
    """A block of queries meets each block of keys with a running softmax, so that no score is stored."""
    m, dtype = TritonMath(w), w.dtypes[0]
    side = 64 if dtype.is_half else 32  # Exact float32 has no matrix unit, and its larger blocks spill.
    height, keys = (block_size(x.extent, side, MIN_SIDE) for x in (kernel.query, kernel.key))
    depth, width = (block_size(x.extent, 2 * side, MIN_SIDE) for x in (kernel.feature, kernel.value_feature))
    counts = (
        kernel.batch.extent,
        kernel.head.extent,
        ceil_divide(kernel.query.extent, height),
        ceil_divide(kernel.value_feature.extent, width),
    )
    batch, head, query_block, feature_block = w.split_task(*counts)
    own: dict[Axis, Span] = {kernel.batch: (batch, None), kernel.head: (head, None)}
    queries = {kernel.query: w.span(query_block, height, 0, kernel.query.extent, height)}
    features = {kernel.value_feature: w.span(feature_block, width, 1, kernel.value_feature.extent, width)}
    peak, total = w.block(-math.inf, F32, {0: height}), w.block(0, F32, {0: height})
    sums, end = w.block(0, F32, {0: height, 1: width}), w.size(kernel.key.extent)
    with w.loop(w.minimum(end, (query_block + 1) * height) if kernel.causal else end, keys) as first:
        down, across = (w.span(first, keys, dimension, kernel.key.extent) for dimension in (0, 1))
        scores = w.block(0, F32, {0: height, 1: keys})
        with w.loop(w.size(kernel.feature.extent), depth) as start:
            rows, columns = (w.span(start, depth, dimension, kernel.feature.extent) for dimension in (0, 1))
            q = _load(w, kernel.q, {**own, **queries, kernel.feature: columns}, (height, depth))
            k = _load(w, kernel.k, {**own, kernel.key: across, kernel.feature: rows}, (depth, keys))
            w.assign(scores, add_product(w, scores, q, k))
        scores *= kernel.scale
        if kernel.mask:
            scores += _load(w, kernel.mask, {**own, **queries, kernel.key: across}, (height, keys))
        if (
            is_seen := w.all_of(across[1], across[0] <= queries[kernel.query][0] if kernel.causal else None)
        ) is not None:
            scores = w.where(is_seen, scores, -math.inf)
        # A NaN is passed over here, and spreads through the sums.
        highest = w.maximum(w.let(f"tl.max({scores}, 1, keep_dims=True)", F32), peak)
        shift = w.where(w.equal(highest, -math.inf), 0, highest)
        decay, weights = (w.let(f"tl.exp({x - shift})", F32) for x in (peak, scores))
        v = _load(w, kernel.v, {**own, **features, kernel.key: down}, (keys, width))
        w.assign(sums, add_product(w, sums * decay, m.convert(weights, dtype), v))
        w.assign(total, total * decay + reduce(w, weights, "sum", 1))
        w.assign(peak, highest)
    has_no_keys = w.equal(w.as_block(end), 0)
    is_zeroed = (
        ~(total > 0)
        if kernel.undefined == "zero"
        else w.equal(total, 0) & (has_no_keys | (kernel.undefined == "unseen"))
    )
    spans: dict[Axis, Span] = {**own, **queries, **features}
    offset = w.size(kernel.out.offset, {axis: at for axis, (at, _) in spans.items()})
    w.store(
        offset, m.convert(w.where(is_zeroed, 0, sums / total), dtype), (height, width), *(x for _, x in spans.values())
    )
    return product(counts)
