"""How much arithmetic a kernel must do, whatever the target makes of it, and whose work that is."""

import itertools
from dataclasses import replace

from tensorglass.ir.graph import Node, Source
from tensorglass.ir.operators import Gather, Reduce
from tensorglass.ir.pointwise import Cast, Copy
from tensorglass.ir.sizes import Size, product
from tensorglass.ir.winograd import POINTS, patches_of, transforms
from tensorglass.schedule import kernels
from tensorglass.schedule.operands import WHOLE_OPERATORS
from tensorglass.schedule.terms import Apply, Reduction

EVERYTHING = 1 << 62


def flops_of(kernel: kernels.Kernel) -> Size:
    """A product counts two for each term, as is usual, and its epilogue nothing."""
    if isinstance(kernel, kernels.WinogradInputKernel | kernels.WinogradOutputKernel):
        is_input = isinstance(kernel, kernels.WinogradInputKernel)
        channel, matrix = getattr(kernel, "channel" if is_input else "column"), transforms()[0 if is_input else 2]
        terms = sum(map(bool, itertools.chain(*matrix))) * (len(matrix) + POINTS)
        return product((*patches_of(kernel.results), channel.extent, 2 * terms))
    if isinstance(kernel, kernels.MatMulKernel):
        taps = kernel.taps if isinstance(kernel, kernels.ConvolutionKernel) else ()
        depth = () if isinstance(kernel, kernels.DepthwiseKernel) else (kernel.k,)
        return 2 * product(axis.extent for axis in (kernel.batch, kernel.row, kernel.column, *depth, *taps))
    if isinstance(kernel, kernels.AttentionKernel):
        pairs = product(axis.extent for axis in (kernel.batch, kernel.head, kernel.query, kernel.key))
        return pairs * (kernel.feature.extent + kernel.value_feature.extent) * (1 if kernel.causal else 2)
    if isinstance(kernel, kernels.PagedAttentionKernel | kernels.QuantizeKernel):
        return 0  # It depends on the data, or is no part of a call.
    if isinstance(kernel, kernels.LibraryKernel):
        result, a, b = (x.shape for x in kernel.tensors[:3])
        return 2 * product(result) * (product(b[1:]) if kernel.is_convolution else a[-1])
    if isinstance(kernel, kernels.RecurrenceKernel):
        return 2 * kernel.time.extent * kernel.row.extent * kernel.cell.gates * kernel.features * kernel.features
    if isinstance(kernel, kernels.LoopKernel):
        body, total = kernel.store.body, list[Size]()
        for term, free in zip(body, body.free_axes(), strict=True):
            if term.dtype.is_float and isinstance(term, Reduction):
                total.append(product(axis.extent for axis in free) * term.axis.extent)
            elif term.dtype.is_float and isinstance(term, Apply) and not isinstance(term.op, Cast | Copy):
                total.append(product(axis.extent for axis in free) * term.op.cost)
        return sum(total)
    return kernel.row.extent * kernel.column.extent


def reach_of(kernel: kernels.Kernel) -> Size:
    """A gather reads only a few rows of its table, and a product may read a slice."""
    if isinstance(kernel, kernels.PagedAttentionKernel):
        return kernel.token.extent * kernel.head.extent * kernel.feature.extent
    if type(kernel) is kernels.MatMulKernel:
        rows, columns, depth = (axis.extent for axis in (kernel.row, kernel.column, kernel.k))
        return kernel.batch.extent * (rows * columns + (rows + columns) * depth)
    if not isinstance(kernel, kernels.LoopKernel):
        return EVERYTHING
    folds = {term.axis for term in kernel.store.body if isinstance(term, Reduction)}
    return product(axis.extent for axis in folds | {kernel.row, kernel.column})


def title_of(nodes: list[Node]) -> Source:
    """The heaviest node's source. If passes merged several into it, they go by the module that holds them all."""
    main = max(reversed(nodes), key=lambda x: [isinstance(x.op, kind) for kind in (WHOLE_OPERATORS, Reduce, Gather)])
    levels = zip(*(source.module.split(".") for source in main.sources), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return replace(main.sources[0], module=".".join(names[0] for names in shared))
