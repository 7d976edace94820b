"""The grain of parallel work follows the thread count of the launch, and changes no bit of a result."""

import itertools

import pytest

from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.ir.sizes import Symbol, ceil_divide, evaluate
from tensorglass.program.program import THREADS


@pytest.mark.parametrize(("largest", "smallest", "multiple"), [(144, 24, 8), (5, 1, 1), (7, 30, 6)])
def test_a_split_has_no_empty_or_oversized_part(largest, smallest, multiple):
    n, m = Symbol("n"), Symbol("m")
    limits = {"largest": largest, "smallest": smallest, "multiple": multiple}
    dynamic = split(n.expr, other_tasks=m.expr, **limits)
    for extent, other_tasks in itertools.product([0, 1, 7, 49, 128, 4097], [0, 1, 11, 500]):
        static = split(extent, other_tasks=other_tasks, **limits)
        units = ceil_divide(extent, multiple)
        for threads in 1, 2, 13, 64, 512:
            parts = evaluate(static.parts, {THREADS: threads})
            assert parts == evaluate(dynamic.parts, {THREADS: threads, n: extent, m: other_tasks})
            assert parts <= units
            assert parts * static.largest >= extent
            assert static.largest <= dynamic.largest < largest + multiple


def test_a_split_gives_each_thread_a_whole_number_of_tasks():
    rows = split(128, largest=144, smallest=24, multiple=8, other_tasks=16)
    assert [16 * evaluate(rows.parts, {THREADS: threads}) for threads in (2, 16, 64)] == [32, 64, 64]
