"""The kernel for embedding bags. It reduces a strip of columns in registers, and prefetches the rows that come next."""

from tensorglass.backends.cpu.builder import Integer, Mask, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.sizes import interval, maximum, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import BagKernel

# A strip's accumulators take half of AVX2's registers.
STRIP_REGISTERS = 8
# So many cache lines are requested ahead, which is about as many as a core can have in flight.
PREFETCH_LINES = 64
# A table of up to this many elements stays in L2, where prefetching only costs instructions.
MAX_CACHED_ELEMENTS = 1 << 17
# A task reads about this many elements of the table at least, which takes a microsecond or two.
MIN_TASK_ELEMENTS = 4096
# What reading one element of a scattered row costs, in operations on single elements of a vector.
WORK_PER_ELEMENT = 4


def emit_bags(frame: KernelFrame, kernel: BagKernel) -> CpuWorkload:
    """Emit a kernel whose tasks each take a range of bags. A bag's rows are combined in order."""
    b = frame.b
    width = kernel.column.extent
    elements = (kernel.entry.extent + kernel.bag.extent) * width
    min_bags = MIN_TASK_ELEMENTS * kernel.bag.extent // maximum(elements, 1)
    bags = split(kernel.bag.extent, smallest=min_bags)
    strip = STRIP_REGISTERS * b.lanes * DType.F32.size // frame.buffers[0].dtype.size
    first_bag, end_bag = bags.range(frame, frame.task)
    with b.loop(end_bag, start=first_bag) as number:
        bag = _Bag(frame, kernel, number)
        rest = width % strip
        if interval(width)[1] >= strip:
            with b.loop(frame.size(width - rest), step=strip) as column:
                bag.reduce(column, [None] * (strip // b.lanes))
        if rest != 0:
            left = frame.size(rest)
            with b.when(b.binary(">", left, 0)):
                starts = range(0, rest if isinstance(rest, int) else strip, b.lanes)
                full = rest - b.lanes if isinstance(rest, int) else -1
                masks = [None if at <= full else b.first_lanes(left - at) for at in starts]
                bag.reduce(frame.size(width - rest), masks)
    return CpuWorkload(tasks=bags.parts, work=elements * WORK_PER_ELEMENT)


class _Bag:
    """The emitter of one bag's work. Making it emits the checks of the bag's bounds."""

    def __init__(self, frame: KernelFrame, kernel: BagKernel, number: Value) -> None:
        b = frame.b
        self.frame = frame
        self.kernel = kernel
        self.out = frame.buffers[0] + number * frame.size(kernel.column.extent)
        self.start = frame.at(kernel.bounds, {kernel.bound: number})[0]
        self.end = frame.at(kernel.bounds, {kernel.bound: number + 1})[0]
        entries = frame.size(kernel.entry.extent)
        frame.fail_if((self.end < 0) | (self.end > entries), 0, self.end, entries)
        latest_start = b.where(b.equal(number, 0), 0, self.end)
        frame.fail_if((self.start < 0) | (self.start > latest_start), 0, self.start, latest_start)

    def reduce(self, column: Integer, masks: list[Mask]) -> None:
        """Reduce the strip that starts at `column`, and has one vector for each of `masks`."""
        frame = self.frame
        kernel = self.kernel
        b = frame.b
        dtype = self.out.dtype
        accumulators = [b.variable(b.constant(0, dtype, b.lanes)) for _ in masks]
        count = b.variable(0)
        with b.loop(self.end, start=self.start) as entry:
            if typical(kernel.row.extent * kernel.column.extent) > MAX_CACHED_ELEMENTS:
                self._prefetch(entry, column, len(masks) * b.lanes)
            index = self._index(entry)
            rows = frame.size(kernel.row.extent)
            frame.fail_if((index < 0) | (index >= rows), 0, index, rows)
            # No index that has passed the check is negative.
            with b.when(~b.equal(index, -1 if kernel.op.padding is None else kernel.op.padding)):
                row = self._row(index) + column
                for n, (accumulator, mask) in enumerate(zip(accumulators, masks, strict=True)):
                    x = CpuMath(frame).convert(row.load(n * b.lanes, mask), dtype)
                    accumulator.value = self._combined(accumulator.value, x, entry, count.value)
                count.value += 1
        for n, (accumulator, mask) in enumerate(zip(accumulators, masks, strict=True)):
            result = accumulator.value
            if kernel.op.mode == "mean":
                result /= b.convert(b.maximum(count.value, 1), dtype)
            self.out.store(column + n * b.lanes, result, mask)

    def _combined(self, so_far: Value, x: Value, entry: Value, earlier_rows: Value) -> Value:
        b = self.frame.b
        kernel = self.kernel
        if kernel.op.mode == "max":
            return b.where(b.equal(earlier_rows, 0), x, b.maximum(x, so_far))
        if kernel.weights:
            return b.fma(x, self.frame.at(kernel.weights, {kernel.entry: entry})[0], so_far)
        return so_far + x

    def _index(self, entry: Value) -> Value:
        return self.frame.at(self.kernel.indices, {self.kernel.entry: entry})[0]

    def _row(self, index: Value) -> Pointer:
        return self.frame.at(self.kernel.table, {self.kernel.row: index, self.kernel.column: 0})

    def _prefetch(self, entry: Value, column: Integer, width: int) -> None:
        """Prefetch the strip of a later entry's row, which may belong to a later bag."""
        line = CACHE_LINE // self.frame.buffers[self.kernel.table.buffer].dtype.size
        distance = PREFETCH_LINES // len(range(0, width, line))
        later = self.frame.b.minimum(entry + distance, self.frame.size(self.kernel.entry.extent - 1))
        row = self._row(self._index(later)) + column
        for offset in range(0, width, line):
            row.prefetch(offset)
