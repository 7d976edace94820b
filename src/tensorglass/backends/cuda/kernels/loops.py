"""Emits the Triton kernels that loop over rows and columns: fused pointwise work, reductions, norms and scatters."""

from dataclasses import dataclass

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath
from tensorglass.backends.cuda.kernels.terms import AxisLanes, TritonScope, TritonTermEmitter
from tensorglass.backends.cuda.kernels.writer import TritonWriter, block_size
from tensorglass.ir.pointwise import COMBINERS
from tensorglass.ir.sizes import Size, axes_in, ceil_divide, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Lookup, Reduction

# For each of a program's 128 threads, eight elements: one 16-byte load of 16-bit floats.
PROGRAM_ELEMENTS = 1024
_ATOMIC_TYPES = (DType.F32, DType.F64, DType.I32, DType.I64)


@dataclass(frozen=True)
class _TritonLoopTiling:
    """How the rows and columns of a loop kernel are divided among Triton programs."""

    height: int  # Rows in a block.
    width: int  # Columns in a block.
    max_lanes: list[int]  # The largest block length along each block dimension.
    is_atomic: bool  # The kernel is a scatter that sums with atomic adds.
    is_serial: bool  # The kernel is a scatter whose order matters, so one program loops over all the rows.
    whole_rows: bool  # A program loops over all the columns of its rows.


def emit_loops(w: TritonWriter, kernel: LoopKernel, deterministic: bool) -> Size:
    """Emit a kernel that computes and stores a value at each row and column, and return its number of programs.

    A program handles one block of rows and columns, or whole rows if it has to reduce them first.
    """
    row = kernel.row
    column = kernel.column
    tiling = _choose_tiling(kernel, w.rank, deterministic)
    row_blocks = 1 if tiling.is_serial else ceil_divide(row.extent, tiling.height)
    column_blocks = 1 if tiling.whole_rows else ceil_divide(column.extent, tiling.width)
    row_block, column_block = w.grid_index(row_blocks, column_blocks)

    with w.loop(w.size(row.extent) if tiling.is_serial else 1) as serial_row:
        rows = w.masked_range(row_block + serial_row, tiling.height, 0, row.extent, unit=tiling.height)
        row_scope = TritonScope(w.lines, {row: AxisLanes(*rows, dimension=0, count=tiling.height)})
        with w.loop(w.size(column.extent) if tiling.whole_rows else 1, tiling.width) as first_column:
            if tiling.whole_rows:
                columns = w.masked_range(first_column, tiling.width, 1, column.extent)
            else:
                columns = w.masked_range(column_block, tiling.width, 1, column.extent, unit=tiling.width)
            scope = TritonScope(w.lines, {column: AxisLanes(*columns, dimension=1, count=tiling.width)}, row_scope)
            _emit_block(w, kernel, tiling, scope)
    return row_blocks * column_blocks


def _emit_block(w: TritonWriter, kernel: LoopKernel, tiling: _TritonLoopTiling, scope: TritonScope) -> None:
    """Compute one block of results and store it. A scatter that reduces combines it with what the output holds."""
    store = kernel.store
    terms = TritonTermEmitter(w, store, tiling.max_lanes)
    value = terms.value(store.value, scope)
    offset = terms.size(store.offset, scope)
    masks = terms.masks(axes_in(store.offset) | {kernel.row, kernel.column}, scope)
    if kernel.combine and not tiling.is_atomic:
        previous = w.load(0, offset, *masks)
        value = COMBINERS[kernel.combine].scalar(TritonMath(w), previous, value)
    shape = w.shape({0: tiling.height, 1: tiling.width})
    w.store(offset, value, shape, *masks, atomic_add=tiling.is_atomic)
    if tiling.is_serial:
        w.barrier()


def _choose_tiling(kernel: LoopKernel, rank: int, deterministic: bool) -> _TritonLoopTiling:
    """Choose a loop kernel's block shape and, if its stores may collide, between atomic adds and a serial loop."""
    body = kernel.store.body
    free_axes = body.free_axes()
    reductions = {n: term for n, term in enumerate(body) if isinstance(term, Reduction)}
    reduces_rows = any(kernel.column not in free_axes[n] for n in reductions)

    can_add_atomically = kernel.combine == "sum" and kernel.store.dtype in _ATOMIC_TYPES
    is_atomic = kernel.ordered and can_add_atomically and not deterministic
    is_serial = kernel.ordered and not is_atomic

    max_lanes = [1, PROGRAM_ELEMENTS] if rank == 2 else [1, 128, 8] + [1] * (rank - 3)
    max_width = max_lanes[1]
    one_column_at_a_time = is_serial and not _columns_never_collide(kernel)
    width = block_size(kernel.column.extent, 1 if one_column_at_a_time else max_width)
    reduction_widths = [block_size(term.axis.extent, max_width) for term in reductions.values()]
    max_height = max(1, max_width // max([width, *reduction_widths]))
    return _TritonLoopTiling(
        height=1 if is_serial else block_size(kernel.row.extent, max_height),
        width=width,
        max_lanes=max_lanes,
        is_atomic=is_atomic,
        is_serial=is_serial,
        whole_rows=is_serial or reduces_rows,
    )


def _columns_never_collide(kernel: LoopKernel) -> bool:
    """Tell whether the columns of one row are sure to be stored at different offsets."""
    store = kernel.store
    offset_axes = axes_in(store.offset)
    for term, free_axes in zip(store.body, store.body.free_axes(), strict=True):
        if isinstance(term, Lookup | Reduction) and term.axis in offset_axes and kernel.column in free_axes:
            return False
    stride = stride_along(store.offset, kernel.column)
    return stride is not None and typical(stride) != 0
