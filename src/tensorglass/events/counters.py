"""Samples the process's performance counters during a profile.

Samples are taken as calls and scopes end, since a sampling thread would take a core from the kernels.
"""

import errno
import itertools
import resource
from collections.abc import Mapping

from tensorglass.events.collector import Collector
from tensorglass.events.events import SamplerRange, Samples
from tensorglass.system import clock
from tensorglass.system.perf import HARDWARE, PerfCounters

FIRST_INTERVAL = 2_000_000  # In nanoseconds.
# The next sample waits at least this many times as long as the last one took. Reading hardware counters takes a system
# call for each counter and thread, so its cost varies a hundredfold.
INTERVAL_PER_COST = 500
# A thread may be descheduled during a sample, which must not put off the next for longer than this.
MAX_DELAY = 250_000_000
# Past this many, neighbouring samples merge and the interval doubles, so a long profile stays covered.
MAX_SAMPLES = 1 << 14

_REASONS = {
    errno.ENOENT: "this machine does not expose them",
    errno.EACCES: "kernel.perf_event_paranoid or the container forbids them",
    errno.EPERM: "kernel.perf_event_paranoid or the container forbids them",
}


class CounterSampler:
    """A time series of the process's page faults and context switches, and of hardware `events` where allowed."""

    def __init__(self, events: Mapping[str, tuple[int, int]] = HARDWARE) -> None:
        self._hardware: PerfCounters | None = None
        self._notes: list[str] = []
        try:
            self._hardware = PerfCounters(events)
        except OSError as error:
            self._notes.append(f"No hardware counters: {_REASONS.get(error.errno or 0, error.strerror)}.")
        self._metrics = ("page faults", "context switches", *(events if self._hardware else ()))
        self._interval = FIRST_INTERVAL
        self._totals = [self._read()]
        self.first_due = self._totals[0][0] + FIRST_INTERVAL

    def _read(self) -> tuple[int, list[float]]:
        """Return the current time, and each metric's total so far."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        software = [float(usage.ru_minflt + usage.ru_majflt), float(usage.ru_nvcsw + usage.ru_nivcsw)]
        return clock.now(), software + (self._hardware.read() if self._hardware else [])

    def sample(self) -> int:
        """Take a sample, and return the time at which the next is due."""
        start = clock.now()
        self._totals.append(self._read())
        end = clock.now()
        if len(self._totals) > MAX_SAMPLES:
            self._interval *= 2
            self._totals = self._totals[::2]
        return end + max(self._interval, min((end - start) * INTERVAL_PER_COST, MAX_DELAY))

    def finish(self, collector: Collector) -> None:
        """Take a last sample, close the counters and add the samples to `collector`.

        Each value is given as a rate per second, since the samples are not evenly spaced.
        """
        totals = [*self._totals, self._read()]
        self.close()
        ranges = []
        for number, ((start, before), (end, after)) in enumerate(itertools.pairwise(totals)):
            rates = tuple((b - a) * 1e9 / max(end - start, 1) for a, b in zip(before, after, strict=True))
            ranges.append(SamplerRange(number, start, end, rates))
        collector.add_samples(Samples(tuple(f"{metric} per second" for metric in self._metrics), ranges))
        collector.trace.notes += self._notes

    def close(self) -> None:
        if self._hardware:
            self._hardware.close()
