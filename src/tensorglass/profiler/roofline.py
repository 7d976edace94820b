"""This machine's measured limits, and the least time in which they let a step run."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorglass.backends.cpu.isa import select_target
from tensorglass.runtime.native.linker import Library
from tensorglass.system.pages import Pages

# For each thread: what fits a core's own cache, what fits the shared one, and what fits neither.
WORKING_SETS = (192 << 10, 4 << 20, 128 << 20)
MAX_MEASURED_BYTES = 1 << 30
# Each limit is the best of this many tries, of some milliseconds each.
TRIES = 9
# Not a multiple of a page, so that the read's streams don't fall on the same cache sets.
_STREAM_GAP = 8 * 576


def measure(threads: int, precisions: Iterable[str]) -> dict[str, Any]:
    """`peaks` are in operations per second. `bandwidths` pair a number of bytes with how fast so many can be read."""
    peaks = {precision: _peak(threads, precision) for precision in sorted({"float32", *precisions})}
    return {"target": str(select_target(None)), "threads": threads, "peaks": peaks, "bandwidths": _bandwidths(threads)}


def forget_peaks() -> None:
    _peak.cache_clear()


def _probes(precision: str) -> tuple[Any, Any, int, Library]:
    """The two loops, the operations in one turn of the first, and what keeps them loaded."""
    from tensorglass.backends.cpu.backend import CpuBackend
    from tensorglass.backends.cpu.codegen import cached_helper
    from tensorglass.backends.cpu.probes import READ, SUMS, Probes
    from tensorglass.compiler.code import helper_cache

    target = select_target(None, precision)
    probes = Probes(target.operand_type(precision))
    library = Library([cached_helper(probes, target, helper_cache(CpuBackend(target)))], (probes.symbol, READ))
    multiply, read = (
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * n)(library[x]) for x, n in ((probes.symbol, 1), (READ, 3))
    )
    return multiply, read, 2 * SUMS * target.isa.lanes * 4 // probes.operand.size, library


@functools.cache
def _peak(threads: int, precision: str) -> float:
    (multiply, _, operations, _library), turns = _probes(precision), 1 << 22
    return _rate(threads, lambda _: multiply(turns)) * turns * operations


@functools.cache
def _bandwidths(threads: int) -> list[list[float]]:
    _, read, _, _library = _probes("float32")

    def of(size: int) -> list[float]:
        memory, turns = Pages(size * threads), max((256 << 20) // size, 1)
        memory.bytes[:] = 0  # Untouched pages would all be the system's one page of zeros.
        return [
            size * threads,
            _rate(threads, lambda n: read(memory.address + n * size, size // 4, turns)) * size * turns,
        ]

    return [of(min(size, MAX_MEASURED_BYTES // threads) // 4096 * 4096 + _STREAM_GAP) for size in WORKING_SETS]


def _rate(threads: int, work: Callable[[int], None]) -> float:
    """How many times a second `work` is done, by so many threads at once."""
    together, spans = threading.Barrier(threads), [[(0.0, 0.0)] * threads for _ in range(TRIES)]

    def run(number: int) -> None:
        for attempt in spans:
            together.wait()
            start = time.perf_counter()
            work(number)
            attempt[number] = start, time.perf_counter()

    team = [threading.Thread(target=run, args=(number,)) for number in range(threads)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in team:
            action(thread)
    return threads / min(max(end for _, end in attempt) - min(start for start, _ in attempt) for attempt in spans)


def least_seconds(roofline: Mapping[str, Any], details: Mapping[str, Any]) -> tuple[float, float]:
    """For its arithmetic, and for its memory. Each call reads all the weights, so their sum decides where they lie."""

    def reading(size: int, among: int) -> float:
        bandwidths = roofline["bandwidths"]
        return float(size / next((rate for limit, rate in bandwidths if among <= 4 * limit), bandwidths[-1][1]))

    weights, others = details["weight_bytes"], details["bytes"] - details["weight_bytes"]
    peak = roofline["peaks"][details["precision"]] * min(details["team"] / roofline["threads"], 1)
    return details["flops"] / peak, reading(weights, details["model_bytes"]) + reading(others, others)
