"""Estimates a kernel's FLOPs and memory traffic for any target, and picks the operator that reports name it after."""

import itertools
from dataclasses import replace

from tensorglass.ir.graph import Node, Source
from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Gather, Reduce, Scan
from tensorglass.ir.pointwise import Cast, Copy
from tensorglass.ir.sizes import Axis, Size, product
from tensorglass.ir.winograd import (
    INPUT_PATCH,
    OUTPUT_PATCH,
    Matrix,
    filter_chunks,
    patch_algorithm,
)
from tensorglass.schedule import kernels
from tensorglass.schedule.operands import DEDICATED_OPERATORS
from tensorglass.schedule.terms import Apply, Body, Reduction

# An element count larger than any buffer's.
UNBOUNDED = 1 << 62


def flops_of(kernel: kernels.Kernel) -> Size:
    """Count the floating-point operations that a kernel must do, however the target implements it.

    As is usual, a matmul counts two for each multiply-add and nothing for its epilogue.
    """
    if isinstance(kernel, kernels.WinogradInputKernel):
        algorithm = patch_algorithm(kernel.stride)
        return _winograd_flops(algorithm.input, algorithm.patches_of(kernel.results), kernel.channel)
    if isinstance(kernel, kernels.WinogradOutputKernel):
        algorithm = patch_algorithm(kernel.stride)
        return _winograd_flops(algorithm.output, algorithm.patches_of(kernel.results), kernel.column)
    if isinstance(kernel, kernels.WinogradMatMulKernel):
        return 2 * kernel.patches * INPUT_PATCH**2 * kernel.k * kernel.columns
    if isinstance(kernel, kernels.WinogradConvolutionKernel):
        algorithm = patch_algorithm(kernel.stride)
        patches = product(algorithm.patches_of(kernel.results))
        return 2 * patches * algorithm.points**2 * kernel.k.extent * kernel.column.extent
    if isinstance(kernel, kernels.WinogradLineKernel):
        chunks, size = filter_chunks(kernel.window)
        per_patch = 2 * (OUTPUT_PATCH + size - 1) * chunks * kernel.k.extent * kernel.column.extent
        return kernel.row.extent * per_patch // OUTPUT_PATCH
    if isinstance(kernel, kernels.FusedDepthwiseKernel):
        images = kernel.pixel[0].extent
        matmul = product(axis.extent for axis in (*kernel.pixel, kernel.k))
        depthwise = images * product(window.count * window.taps for window in kernel.op.windows)
        return 2 * (matmul + depthwise) * kernel.column.extent
    if isinstance(kernel, kernels.MatMulKernel):
        taps = kernel.taps if isinstance(kernel, kernels.ConvolutionKernel) else ()
        k = () if isinstance(kernel, kernels.DepthwiseKernel) else (kernel.k,)
        return 2 * product(axis.extent for axis in (kernel.batch, kernel.row, kernel.column, *k, *taps))
    if isinstance(kernel, kernels.AttentionKernel):
        scores = product(axis.extent for axis in (kernel.batch, kernel.head, kernel.query, kernel.key))
        if isinstance(kernel, kernels.SpanAttentionKernel):  # As if every sequence were the longest.
            rows = kernel.first_token if kernel.queries == "all" else kernel.batch
            scores = product(axis.extent for axis in (rows, kernel.head, kernel.key))
        multiply_adds = scores * (kernel.feature.extent + kernel.value_feature.extent)
        return multiply_adds if kernel.causal else 2 * multiply_adds  # A causal mask skips half of the scores.
    if isinstance(kernel, kernels.PackRowsKernel):
        return 0  # Its matmul has the count.
    if isinstance(kernel, kernels.PagedAttentionKernel):
        return 0  # It depends on the data.
    if isinstance(kernel, kernels.QuantizeKernel | kernels.PanelSumsKernel | kernels.PairTermsKernel):
        return 0  # They prepare weights.
    if isinstance(kernel, kernels.LibraryKernel):
        result, a, b = (tensor.shape for tensor in kernel.tensors[:3])
        reduction_size = product(b[1:]) if kernel.is_convolution else a[-1]
        return 2 * product(result) * reduction_size
    if isinstance(kernel, kernels.RecurrenceKernel):
        return 2 * kernel.time.extent * kernel.row.extent * kernel.cell.gates * kernel.features * kernel.features
    if isinstance(kernel, kernels.SamplingKernel):
        results = product(axis.extent for axis in (kernel.image, kernel.channel, kernel.sample))
        return 2 * results * product(kernel.op.taps for _ in kernel.space)
    if isinstance(kernel, kernels.SuppressionKernel):
        return product(axis.extent for axis in kernel.axes)
    if isinstance(kernel, kernels.SearchKernel | kernels.CompactionKernel):
        return kernel.element.extent
    if isinstance(kernel, kernels.BagKernel):
        return kernel.entry.extent * kernel.column.extent
    if isinstance(kernel, kernels.LoopKernel):
        return _body_flops(kernel.store.body)
    if isinstance(kernel, kernels.ScanKernel) and kernel.across:
        return kernel.row.extent * kernel.column.extent * kernel.across.extent
    return kernel.row.extent * kernel.column.extent


def _winograd_flops(transform: Matrix, patches: Shape, channel: Axis) -> Size:
    """Count the FLOPs of applying the sparse `transform` along both axes of every patch, for every channel."""
    nonzeros = sum(1 for entry in itertools.chain(*transform) if entry)
    multiply_adds = nonzeros * (len(transform) + len(transform[0]))
    return product((*patches, channel.extent, 2 * multiply_adds))


def _body_flops(body: Body) -> Size:
    """Count the FLOPs of a loop kernel's body, with each term evaluated only along the axes that it depends on."""
    total: Size = 0
    for term, free in zip(body, body.free_axes(), strict=True):
        if not term.dtype.is_float:
            continue
        if isinstance(term, Reduction):
            total += product(axis.extent for axis in free) * term.axis.extent
        elif isinstance(term, Apply) and not isinstance(term.op, Cast | Copy):
            total += product(axis.extent for axis in free) * term.op.cost
    return total


def reach_of(kernel: kernels.Kernel) -> Size:
    """Estimate the most elements that a kernel touches in any one buffer, or return `UNBOUNDED` if that is unknown.

    This can be far less than the buffer's size: a gather reads a few rows of its table, and a matmul may read a slice.
    """
    if isinstance(kernel, kernels.PagedAttentionKernel):
        return kernel.token.extent * kernel.head.extent * kernel.feature.extent
    if isinstance(kernel, kernels.MatMulKernel) and kernel.groups:
        weights = kernel.groups.count * kernel.k.extent * kernel.column.extent
        return weights + kernel.row.extent * (kernel.k.extent + kernel.column.extent)
    if type(kernel) is kernels.MatMulKernel or isinstance(kernel, kernels.PairedMatMulKernel):
        rows = kernel.row.extent
        columns = kernel.column.extent
        return kernel.batch.extent * (rows * columns + (rows + columns) * kernel.k.extent)
    if isinstance(kernel, kernels.BagKernel):
        return (kernel.entry.extent + kernel.bound.extent) * kernel.column.extent
    if not isinstance(kernel, kernels.LoopKernel):
        return UNBOUNDED
    reduction_axes = {term.axis for term in kernel.store.body if isinstance(term, Reduction)}
    return product(axis.extent for axis in reduction_axes | {kernel.row, kernel.column})


def title_of(nodes: list[Node]) -> Source:
    """Pick the source that labels the kernel which fuses `nodes`: that of the costliest kind of node, last on a tie.

    If passes merged several operators into that node, the label has the innermost module that holds them all.
    """

    def cost_rank(node: Node) -> list[bool]:
        return [isinstance(node.op, kind) for kind in (DEDICATED_OPERATORS, Scan, Reduce, Gather)]

    main = max(reversed(nodes), key=cost_rank)
    module_paths = [source.module.split(".") for source in main.sources]
    levels = zip(*module_paths, strict=False)
    common_levels = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return replace(main.sources[0], module=".".join(names[0] for names in common_levels))
