"""Unrolls the loop of a large pointwise kernel, by giving it vectors of several registers.

An elementary function is one long chain of dependent instructions, more than the processor can look past to start on
the next vector. LLVM interleaves the registers of a wide vector, which makes softplus 1.2 to 1.6 times as fast.
Bytes gain in another way, since a vector of the usual lanes fills only a quarter of a register with them.
"""

from collections.abc import Iterator

from tensorglass.backends.cpu.builder import Builder, Integer, Mask, Value
from tensorglass.backends.cpu.kernels.elements import VectorTermEmitter
from tensorglass.ir.pointwise import TRANSCENDENTAL, Bitcast, Cast, Formula, Where
from tensorglass.ir.sizes import typical
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Apply, Constant, Load, Term

# Two chains gain half as much as four.
UNROLL = 4
# Unrolling adds some milliseconds of compile time, which a smaller kernel would take thousands of calls to save.
MIN_ELEMENTS = 1 << 18
# A shorter row would spend too much of its time in the masked vectors at its end.
MIN_COLUMNS = 512
# A costlier body has independent chains of its own, and would take long to compile.
MAX_COST = 8 * TRANSCENDENTAL


def should_unroll(terms: VectorTermEmitter, kernel: LoopKernel) -> bool:
    """Tell whether `kernel` is large, contiguous and pointwise, and is either costly or made of bytes."""
    columns = typical(kernel.column.extent)
    if columns < MIN_COLUMNS or columns * typical(kernel.row.extent) < MIN_ELEMENTS:
        return False
    if kernel.ordered or kernel.transposed or terms.stride(kernel.store.offset, kernel.column) != 1:
        return False
    if not all(_is_plain(terms, kernel, term) for term in terms.body):
        return False
    varying = [term for n, term in enumerate(terms.body) if kernel.column in terms.free_axes[n]]
    widest = max((term.dtype.size for term in varying), default=8)
    is_costly = any(isinstance(term, Apply) and term.op.cost >= TRANSCENDENTAL for term in varying)
    # A vector of 64-bit elements is two registers already, and more of them would spill.
    return (widest == 1 or (widest <= 4 and is_costly)) and terms.cost() <= MAX_COST


def _is_plain(terms: VectorTermEmitter, kernel: LoopKernel, term: Term) -> bool:
    if isinstance(term, Load):
        offset, *guards = term.sizes
        return not guards and terms.stride(offset, kernel.column) in (0, 1)
    if isinstance(term, Apply):
        return isinstance(term.op, Formula | Cast | Bitcast | Where)
    return isinstance(term, Constant)


def unrolled_vectors(b: Builder, stop: Integer, start: Integer) -> Iterator[tuple[Value, Mask]]:
    """Emit the caller's `for` body as `Builder.vectors` does: over wide vectors, and then over masked usual ones."""
    width = UNROLL * b.lanes
    wide_stop = stop - (stop - start) % width
    with b.vectors_of(width), b.loop(wide_stop, start, width) as position:
        yield position, None
    if not (isinstance(stop, int) and isinstance(wide_stop, int) and wide_stop == stop):
        with b.loop(stop, wide_stop, b.lanes) as position:
            yield position, b.first_lanes(stop - position)
