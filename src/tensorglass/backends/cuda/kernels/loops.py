"""The kernels over rows and columns: fused pointwise work, reductions, norms and scatters."""

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath
from tensorglass.backends.cuda.kernels.elements import Elements, Lanes, Scope
from tensorglass.backends.cuda.kernels.writer import Writer, block_size
from tensorglass.ir.pointwise import COMBINERS
from tensorglass.ir.sizes import Size, axes_in, ceil_divide, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Reduction

# For each of a program's 128 threads, eight elements: one 16-byte load of 16-bit floats.
PROGRAM_ELEMENTS = 1024
_ATOMIC_TYPES = (DType.F32, DType.F64, DType.I32, DType.I64)


def emit_loops(w: Writer, kernel: LoopKernel, deterministic: bool) -> Size:
    """A program has a block of rows, and one block of their columns unless it must first reduce them."""
    row, column, store = kernel.row, kernel.column, kernel.store
    folds = [
        (term, free)
        for term, free in zip(store.body, store.body.free_axes(), strict=True)
        if isinstance(term, Reduction)
    ]
    is_atomic = kernel.ordered and kernel.combine == "sum" and store.dtype in _ATOMIC_TYPES and not deterministic
    in_order = kernel.ordered and not is_atomic
    limits = [1, PROGRAM_ELEMENTS] if w.rank == 2 else [1, 128, 8, *[1] * (w.rank - 3)]
    width = block_size(column.extent, limits[1] if not in_order or _columns_never_meet(kernel) else 1)
    widest = max([width, *(block_size(term.axis.extent, limits[1]) for term, _ in folds)])
    height = 1 if in_order else block_size(row.extent, max(1, limits[1] // widest))
    whole_rows = in_order or any(column not in free for _, free in folds)
    counts = 1 if in_order else ceil_divide(row.extent, height), 1 if whole_rows else ceil_divide(column.extent, width)
    elements, (row_block, column_block) = Elements(w, store, limits), w.split_task(*counts)
    with w.loop(w.size(row.extent) if in_order else 1) as turn:
        rows = Scope(w.lines, {row: Lanes(*w.span(row_block + turn, height, 0, row.extent, height), 0, height)})
        with w.loop(w.size(column.extent) if whole_rows else 1, width) as first:
            span = (
                w.span(first, width, 1, column.extent)
                if whole_rows
                else w.span(column_block, width, 1, column.extent, width)
            )
            scope = Scope(w.lines, {column: Lanes(*span, 1, width)}, rows)
            value, offset = elements.value(store.value, scope), elements.size(store.offset, scope)
            masks = elements.masks(axes_in(store.offset) | {row, column}, scope)
            if kernel.combine and not is_atomic:
                value = COMBINERS[kernel.combine].scalar(TritonMath(w), w.load(0, offset, *masks), value)
            w.store(offset, value, w.shape({0: height, 1: width}), *masks, add=is_atomic)
            if in_order:
                w.barrier()
    return counts[0] * counts[1]


def _columns_never_meet(kernel: LoopKernel) -> bool:
    store, wanted = kernel.store, axes_in(kernel.store.offset)
    pairs = zip(store.body, store.body.free_axes(), strict=True)
    looked_up = any(getattr(term, "axis", None) in wanted and kernel.column in free for term, free in pairs)
    stride = stride_along(store.offset, kernel.column)
    return not looked_up and stride is not None and typical(stride) != 0
