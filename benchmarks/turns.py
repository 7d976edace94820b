"""Times calls in turns, so that a noisy machine slows all alike. Importing it also puts the yardstick on the path."""

import statistics
import sys
import time
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
import workloads

build = workloads.build
# Long enough for another runtime's spinning threads to go to sleep.
SETTLE_SECONDS = 0.3


def median_seconds(call, repeat=7):
    return statistics.median(timeit.repeat(call, number=1, repeat=repeat))


def in_turns(calls, rounds=9, repeat=7, settle=SETTLE_SECONDS):
    """For each call, its median time in each round."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for own, call in zip(times, calls, strict=True):
            time.sleep(settle)
            own.append(median_seconds(call, repeat))
    return times


def ratio(above, below):
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def milliseconds(times):
    return f"{1e3 * statistics.median(times):.3g} ms"
