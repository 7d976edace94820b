"""Cuts a kernel's loops into tasks, at a grain that is chosen at launch.

The number of parts is a symbolic size in `THREADS`, which the tape evaluates for each call's shapes and thread count. So
one compiled kernel suits every machine. Only a loop whose iterations are independent may be cut in this way: a sum is
split at fixed places or not at all, or its bits would depend on the thread count.
"""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Value
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum
from tensorglass.program.program import THREADS

# With this many tasks for each thread, stealing evens out unequal tasks and unequal cores.
TASKS_PER_THREAD = 4
# A few threads get at least this many tasks between them, since each waits for half of the last task on average.
MIN_TASKS = 24


@dataclass(frozen=True)
class Split:
    """A loop over `0..extent`, cut into `parts` nearly equal parts that start at multiples of `multiple`.

    No part is empty, and none is longer than `largest`, which doesn't depend on the thread count and so can be the size
    of scratch space. `fewest` is the number of parts that this bound alone calls for.
    """

    extent: Size
    multiple: int
    parts: Size
    fewest: Size
    largest: Size

    def range(self, frame: KernelFrame, part: Value) -> tuple[Value, Value]:
        """Compute the start and the end of the part of that number."""
        units = ceil_divide(self.extent, self.multiple)
        if self.parts == units:
            return frame.block_range(part, self.multiple, self.extent)
        count = frame.size(units)
        parts = frame.size(self.parts)
        start = part * count // parts * self.multiple
        end = (part + 1) * count // parts * self.multiple
        return start, frame.b.minimum(end, frame.size(self.extent))


def split(extent: Size, *, largest: Size, smallest: Size = 1, multiple: int = 1, other_tasks: Size = 1) -> Split:
    """Cut a loop into as few parts as keep the launch's threads busy.

    Args:
        largest: The most iterations in a part, such as fit a cache. It is rounded up to a `multiple`.
        smallest: The fewest iterations that are worth a task of their own. `largest` wins over it.
        other_tasks: The number of tasks that each part makes, since the kernel's other loops are cut too.
    """
    units = ceil_divide(extent, multiple)
    max_units = maximum(ceil_divide(largest, multiple), 1)
    fewest = ceil_divide(units, max_units)
    most = units // maximum(ceil_divide(smallest, multiple), 1)
    if isinstance(units, int) and isinstance(max_units, int) and units:
        max_units = ceil_divide(units, fewest)
    parts = maximum(fewest, minimum(most, _wanted_parts(most, maximum(other_tasks, 1))))
    return Split(extent=extent, multiple=multiple, parts=parts, fewest=fewest, largest=max_units * multiple)


def _wanted_parts(most: Size, other_tasks: Size) -> Size:
    """Count the parts that give each thread a whole number of tasks, out of at most `most` parts.

    The count is rounded down, since a few tasks more would leave most threads idle for a whole further round.
    """
    threads = THREADS.expr
    rounds = minimum(maximum(most * other_tasks // threads, 1), TASKS_PER_THREAD)
    return maximum(ceil_divide(MIN_TASKS, other_tasks), rounds * threads // other_tasks)
