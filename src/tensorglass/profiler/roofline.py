"""Measures this machine's peak arithmetic and bandwidth, and bounds a step's time by them: the roofline model."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorglass.backends.cpu.isa import select_target
from tensorglass.runtime.native.linker import Library
from tensorglass.system.pages import Pages

# For each thread: what fits a core's own cache, what fits the shared one, and what fits neither.
WORKING_SETS = (192 << 10, 4 << 20, 128 << 20)
MAX_MEASURED_BYTES = 1 << 30
# Each limit is the best of this many tries, of some milliseconds each.
TRIES = 9
# How much one thread does in one try.
_MULTIPLY_ITERATIONS = 1 << 22
_READ_BYTES = 256 << 20
_PAGE_BYTES = 4096
# Not a multiple of a page, so that the read's streams don't fall on the same cache sets.
_STREAM_GAP = 8 * 576


def measure(threads: int, precisions: Iterable[str]) -> dict[str, Any]:
    """Measure this machine's roofline on so many threads, for float32 and for `precisions`. Results are cached.

    In the result, `peaks` has the operations per second of each precision, and `bandwidths` pairs the size of each
    working set with how many bytes per second are read from it.
    """
    peaks = {precision: _peak(threads, precision) for precision in sorted({"float32", *precisions})}
    return {"target": str(select_target(None)), "threads": threads, "peaks": peaks, "bandwidths": _bandwidths(threads)}


def forget_peaks() -> None:
    """Clear the cached arithmetic peaks, so that `measure` takes them again. The bandwidths stay cached."""
    _peak.cache_clear()


@dataclass(frozen=True)
class _LoadedProbes:
    """The native microbenchmarks `multiply(iterations)` and `read(address, floats, passes)`, ready to call."""

    multiply: Callable[[int], None]
    read: Callable[[int, int, int], None]
    operations_per_iteration: int  # Of `multiply`.
    library: Library  # Keeps their code loaded.


def _load_probes(precision: str) -> _LoadedProbes:
    """Compile and link the microbenchmarks for this machine's ISA, multiplying in the given precision."""
    from tensorglass.backends.cpu.backend import CpuBackend
    from tensorglass.backends.cpu.codegen import cached_helper
    from tensorglass.backends.cpu.probes import ACCUMULATORS, READ, Probes
    from tensorglass.compiler.code import helper_cache

    target = select_target(None, precision)
    probes = Probes(target.operand_type(precision))
    code = cached_helper(probes, target, helper_cache(CpuBackend(target)))
    library = Library([code], (probes.symbol, READ))
    word = ctypes.c_int64
    operands_per_vector = target.isa.lanes * 4 // probes.operand.size  # A lane has four bytes.
    return _LoadedProbes(
        multiply=ctypes.CFUNCTYPE(None, word)(library[probes.symbol]),
        read=ctypes.CFUNCTYPE(None, word, word, word)(library[READ]),
        operations_per_iteration=2 * ACCUMULATORS * operands_per_vector,  # A multiply and an add into each accumulator.
        library=library,
    )


@functools.cache
def _peak(threads: int, precision: str) -> float:
    """Measure the most operations per second that so many threads reach in a precision."""
    probes = _load_probes(precision)
    rate = _best_rate(threads, lambda _: probes.multiply(_MULTIPLY_ITERATIONS))
    return rate * _MULTIPLY_ITERATIONS * probes.operations_per_iteration


@functools.cache
def _bandwidths(threads: int) -> list[list[float]]:
    """Measure the read bandwidth of each working set. Return pairs of its size on all threads and bytes per second."""
    probes = _load_probes("float32")
    bandwidths = []
    for working_set in WORKING_SETS:
        pages = min(working_set, MAX_MEASURED_BYTES // threads) // _PAGE_BYTES
        size = pages * _PAGE_BYTES + _STREAM_GAP
        bandwidths.append([size * threads, _read_bandwidth(probes, threads, size)])
    return bandwidths


def _read_bandwidth(probes: _LoadedProbes, threads: int, size: int) -> float:
    """Measure the bytes per second that so many threads read in all, each going over `size` bytes of its own."""
    memory = Pages(size * threads)
    memory.bytes[:] = 0  # Untouched pages would all be the system's one page of zeros.
    passes = max(_READ_BYTES // size, 1)
    floats = size // 4
    rate = _best_rate(threads, lambda thread: probes.read(memory.address + thread * size, floats, passes))
    return rate * size * passes


def _best_rate(threads: int, work: Callable[[int], None]) -> float:
    """Run `work(thread)` on so many threads at once. Return the calls per second, over all threads, of the best try."""
    barrier = threading.Barrier(threads)
    starts = [[0.0] * threads for _ in range(TRIES)]
    ends = [[0.0] * threads for _ in range(TRIES)]

    def run(thread: int) -> None:
        for attempt in range(TRIES):
            barrier.wait()
            starts[attempt][thread] = time.perf_counter()
            work(thread)
            ends[attempt][thread] = time.perf_counter()

    workers = [threading.Thread(target=run, args=(thread,)) for thread in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    shortest = min(max(ends[attempt]) - min(starts[attempt]) for attempt in range(TRIES))
    return threads / shortest


class RooflineBounds(NamedTuple):
    """The least seconds that a step needs for its arithmetic, and for its memory traffic. The larger one binds."""

    compute: float
    memory: float


def time_bounds(roofline: Mapping[str, Any], details: Mapping[str, Any]) -> RooflineBounds:
    """Compute the lower bounds that a roofline puts on the time of a kernel, given its event's `details`.

    Each call reads all the model's weights, so their total size decides which level of cache a kernel's lie in.
    """
    weight_bytes = details["weight_bytes"]
    activation_bytes = details["bytes"] - weight_bytes
    peak = roofline["peaks"][details["precision"]]
    thread_fraction = min(details["team"] / roofline["threads"], 1)
    compute = details["flops"] / (peak * thread_fraction)
    weight_seconds = _read_seconds(roofline, weight_bytes, working_set=details["model_bytes"])
    activation_seconds = _read_seconds(roofline, activation_bytes, working_set=activation_bytes)
    return RooflineBounds(compute, weight_seconds + activation_seconds)


def _read_seconds(roofline: Mapping[str, Any], size: int, working_set: int) -> float:
    """Compute how long reading `size` bytes takes, from the fastest level of memory that can hold `working_set`.

    A level is taken to hold four times the size at which it was measured.
    """
    bandwidths = roofline["bandwidths"]
    slowest = bandwidths[-1][1]
    fitting = (bandwidth for measured_size, bandwidth in bandwidths if working_set <= 4 * measured_size)
    return float(size / next(fitting, slowest))
