"""Cuts a kernel's loops into tasks, at a grain that is chosen at launch.

The number of parts is a symbolic size in `THREADS`, which the tape evaluates for each call's shapes and thread count.
So one compiled kernel suits every machine. Only a loop whose iterations are independent may be cut in this way: a sum
is split at fixed places or not at all, or its bits would depend on the thread count.
"""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Value
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.sizes import BinaryAtom, Size, ceil_divide, evaluate, maximum, minimum
from tensorglass.program.program import THREADS

# With this many tasks for each thread, stealing evens out unequal tasks and unequal cores.
TASKS_PER_THREAD = 4
# Where further tasks repeat work, two for each thread still let a quick one relieve a slow one.
COSTLY_TASKS_PER_THREAD = 2
# A few threads get at least this many tasks between them, since each waits for half of the last task on average.
MIN_TASKS = 24


@dataclass(frozen=True)
class Split:
    """A loop over `0..extent`, cut into `parts` nearly equal parts that start at multiples of `multiple`.

    No part is empty, and none is longer than `largest`, which doesn't depend on the thread count and so can be the size
    of scratch space.
    """

    extent: Size
    multiple: int
    parts: Size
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


def split(
    extent: Size,
    *,
    largest: Size | None = None,
    smallest: Size = 1,
    multiple: int = 1,
    other_tasks: Size = 1,
    repeats_work: bool = False,
) -> Split:
    """Cut a loop into as few parts as keep the launch's threads busy.

    Args:
        largest: The most iterations in a part, such as fit a cache. It is rounded up to a `multiple`.
        smallest: The fewest iterations that are worth a task of their own. A part is shorter only to obey `largest`, or
            if threads would otherwise have no task at all.
        other_tasks: The number of tasks that each part makes, since the kernel's other loops are cut too.
        repeats_work: Whether each part repeats much of the others' work, so that it pays to make few.
    """
    units = ceil_divide(extent, multiple)
    fewest = fewest_parts(extent, largest, multiple)
    parts = units
    if fewest != units:
        most = units // maximum(ceil_divide(smallest, multiple), 1)
        parts = _count_parts(units, fewest, most, other_tasks, repeats_work)

    if largest is None:
        max_units = units
    elif isinstance(units, int) and isinstance(fewest, int) and units:
        max_units = ceil_divide(units, fewest)
    else:
        max_units = maximum(ceil_divide(largest, multiple), 1)
    return Split(extent=extent, multiple=multiple, parts=parts, largest=max_units * multiple)


def fewest_parts(extent: Size, largest: Size | None, multiple: int = 1) -> Size:
    """Count the parts that `split` makes at the least. A kernel that cuts two loops needs this of the second."""
    units = ceil_divide(extent, multiple)
    if largest is None:
        return minimum(units, 1)
    return ceil_divide(units, maximum(ceil_divide(largest, multiple), 1))


def _count_parts(units: Size, fewest: Size, most: Size, other_tasks: Size, repeats_work: bool) -> Size:
    """Choose into how many parts `units` are cut: `fewest` or more, and over `most` only to occupy idle threads."""
    threads = THREADS.expr
    at_least = fewest
    if not repeats_work:
        for_few_threads = _apply("div", other_tasks + (MIN_TASKS - 1), other_tasks)
        at_least = _apply("max", fewest, _apply("min", most, for_few_threads))

    # The threads take the tasks in rounds. Parts are rounded down, since a few tasks more would cost a whole round.
    max_rounds = COSTLY_TASKS_PER_THREAD if repeats_work else TASKS_PER_THREAD
    wanted_rounds = _apply("min", _apply("div", most * other_tasks, threads), max_rounds)
    needed_rounds = _apply("div", fewest * other_tasks + threads - 1, threads)
    tasks = _apply("max", needed_rounds, wanted_rounds) * threads
    return _apply("max", at_least, _apply("min", units, _apply("div", tasks, other_tasks)))


def _apply(function: str, left: Size, right: Size) -> Size:
    """Make a floor division, a maximum or a minimum. Trying to simplify it would take a millisecond for each split."""
    size = BinaryAtom(function, left, right).expr
    return size if size.variables else evaluate(size, {})
