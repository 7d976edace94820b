"""This machine's measured limits, and the least time in which they let a step run."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

# For each thread: what fits a core's own cache, what fits the shared one, and what fits neither.
WORKING_SETS = (192 << 10, 4 << 20, 128 << 20)
MAX_MEASURED_BYTES = 1 << 30
# Each limit is the best of this many tries, of some milliseconds each.
TRIES = 5
# Not a multiple of a page, so that the read's streams don't fall on the same cache sets.
_STREAM_GAP = 8 * 576


@functools.cache
def measure(threads: int) -> dict[str, Any]:
    """`flops` is in operations per second. `bandwidths` pair a number of bytes with how fast so many can be read."""
    from tensorglass.compiler.code import compile_helper
    from tensorglass.runtime.loader import Library
    from tensorglass.system.pages import Pages
    from tensorglass.targets.cpu import probes
    from tensorglass.targets.cpu.isa import select_target

    target = select_target(None)
    library = Library([compile_helper(probes.Probes(), target)], (probes.MULTIPLY, probes.READ))
    multiply = ctypes.CFUNCTYPE(None, ctypes.c_int64)(library[probes.MULTIPLY])
    read = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library[probes.READ])
    turns, bandwidths = 1 << 22, []
    flops = _rate(threads, lambda _: multiply(turns)) * turns * probes.SUMS * target.isa.lanes * 2
    for size in (min(size, MAX_MEASURED_BYTES // threads) // 4096 * 4096 + _STREAM_GAP for size in WORKING_SETS):
        memory, turns = Pages(size * threads), max((256 << 20) // size, 1)
        memory.bytes[:] = 0  # Untouched pages would all be the system's one page of zeros.
        rate = _rate(
            threads,
            functools.partial(
                lambda at, size, turns, n: read(at + n * size, size // 4, turns), memory.address, size, turns
            ),
        )
        bandwidths.append([size * threads, rate * size * turns])
    return {"target": str(target), "threads": threads, "flops": flops, "bandwidths": bandwidths}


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
    return details["flops"] / roofline["flops"], reading(weights, details["model_bytes"]) + reading(others, others)
