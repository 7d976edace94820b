"""Emits the Triton kernel for a scan along rows, such as `cumsum` or `cumprod`."""

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, reduce
from tensorglass.backends.cuda.kernels.helpers import COMBINE_FUNCTIONS
from tensorglass.backends.cuda.kernels.terms import AxisLanes, TritonScope, TritonTermEmitter
from tensorglass.backends.cuda.kernels.writer import I64, TritonWriter, block_size
from tensorglass.ir.reductions import scan_identity, scan_step
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import ScanKernel


def emit_scan(w: TritonWriter, kernel: ScanKernel) -> Size:
    """Emit an inclusive scan with one program for each row, and return the number of programs.

    A program scans its row a block at a time, in 64 bits, and carries each block's last result into the next block.
    """
    assert kernel.across is None, "only the CPU's passes make scans down columns"
    m = TritonMath(w)
    dtype = kernel.store.dtype
    length = kernel.column.extent
    width = block_size(length, 256)
    wide_type = DType.F64 if dtype.is_float else I64
    identity = scan_identity(kernel.combine, wide_type)
    combine = w.use_helper(COMBINE_FUNCTIONS[kernel.combine])

    carry = w.block(identity, wide_type)
    row = w.cast(w.program_id, I64)
    terms = TritonTermEmitter(w, kernel.store, [1, width])
    row_scope = TritonScope(w.lines, {kernel.row: AxisLanes(row)})
    with w.loop(w.size(length), width) as start:
        columns, mask = w.masked_range(start, width, 1, length)
        scope = TritonScope(w.lines, {kernel.column: AxisLanes(columns, mask, dimension=1, count=width)}, row_scope)
        x = m.convert(terms.value(kernel.store.value, scope), wide_type)
        if mask is not None:
            x = w.where(mask, x, identity)
        x = w.let(f"tl.broadcast_to({x}, (1, {width}))", wide_type)
        scanned = w.let(f"tl.associative_scan({x}, 1, {combine})", wide_type)
        results = scan_step(m, kernel.combine, carry, scanned)

        output_offset = row * w.size(length) + columns
        w.store(output_offset, m.convert(results, dtype), (1, width), mask)

        is_last_lane = w.equal(w.arange(width, 1), width - 1)
        last_result = reduce(w, w.where(is_last_lane, results, 0), "sum", 1)
        w.assign(carry, last_result)
    return kernel.row.extent
