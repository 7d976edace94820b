"""The profiler's public interface: `Profile`, `tg.profile`, `tg.load_profile` and `tg.merge_profiles`."""

import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from tensorglass.errors import OptionError
from tensorglass.events import tracing
from tensorglass.events.collector import Collector, Limits
from tensorglass.events.counters import CounterSampler
from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler import roofline
from tensorglass.profiler.merging import merge_traces
from tensorglass.profiler.rows import COMPUTE_BOUND, Row, rows_of
from tensorglass.profiler.tables import diff_table, profile_table
from tensorglass.profiler.trace_files import load_trace, save_trace
from tensorglass.system import clock, files
from tensorglass.system.cores import available_cores

_ROOFLINE_ATTEMPTS = 2


class _ProfileSession(NamedTuple):
    """What gathers the events and the counters of a profile that has been started."""

    collector: Collector
    sampler: CounterSampler


class Profile:
    """Records every engine's calls on every thread, in a `with` block or between `start` and `stop`."""

    def __init__(self, limits: Limits, trace: Trace | None = None) -> None:
        """Make an unstarted profile, or wrap a finished `trace`. Users call `tg.profile` or `tg.load_profile`."""
        self._limits = limits
        self._trace = trace
        self._is_of_this_machine = trace is None
        self._running: _ProfileSession | None = None

    def start(self) -> Self:
        """Start recording. A profile can be started only once."""
        if self._running or self._trace:
            raise OptionError("A profile is started only once. Make another with tg.profile().")
        sampler = CounterSampler()
        collector = Collector(self._limits, time.time_ns(), clock.now())
        try:
            tracing.start(collector, sampler)
        except OptionError:
            sampler.close()
            raise
        self._running = _ProfileSession(collector, sampler)
        self._pid = os.getpid()
        return self

    def stop(self) -> None:
        """Stop recording. This does nothing if the profile is not running."""
        if self._running is None or self._running.collector.end is not None:
            return
        collector, sampler = self._running
        is_forked_child = os.getpid() != self._pid
        try:
            if not is_forked_child:
                collector.finish_tracers()
        finally:
            tracing.stop(collector)
        if is_forked_child:
            collector.trace.notes.append("This is a forked child, which recorded nothing after the fork.")
        else:
            sampler.finish(collector)

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def events(self) -> list[Event]:
        """The recorded events, in the order of their starts."""
        return self._finished().events

    @property
    def dropped(self) -> dict[str, int]:
        """How many events were not kept, by reason."""
        return self._finished().dropped

    def rows(self, by: str = "kernel", depth: int | None = None) -> list[Row]:
        """Add up the time by "kernel", "operator", "module" or "scope", and return the rows, the slowest first.

        `depth` cuts modules and scopes to so many levels.
        """
        return rows_of(trace_of(self), by, depth)

    def table(self, by: str = "kernel", depth: int | None = None, limit: int | None = 20) -> str:
        """Format the slowest `limit` of `rows(by, depth)` as a table, with advice on where time can be won."""
        return profile_table(trace_of(self), self.rows(by, depth), by, limit).shown()

    def diff(self, later: "Profile", by: str = "module", depth: int | None = None, limit: int | None = 20) -> str:
        """Format a table of how the times changed from this profile to `later`, the largest change first."""
        if not isinstance(later, Profile):
            raise OptionError(f"diff takes a profile, not a {type(later).__name__}. Open a file with tg.load_profile.")
        before = (trace_of(self), self.rows(by, depth))
        after = (trace_of(later), later.rows(by, depth))
        return diff_table(before, after, by, limit).shown()

    def save(self, path: files.Path) -> Path:
        """Write the profile as `.json` or `.json.gz` for Perfetto, or as `.xplane.pb` for XProf. Return its path.

        A path with no suffix is taken as XProf's log folder.
        """
        return save_trace(trace_of(self), Path(path))

    def _finished(self) -> Trace:
        """Give the trace, which is assembled on first use. It is an error if the profile has not been stopped."""
        if self._trace is None:
            if self._running is None or self._running.collector.end is None:
                raise OptionError("The profile has not ended. Read it after its `with` block.")
            self._trace = self._running.collector.finish(self._running.collector.end)
            _add_arena_counter(self._trace)
        return self._trace

    def __repr__(self) -> str:
        has_ended = self._trace or (self._running and self._running.collector.end)
        return self.table() if has_ended else "<Profile: not ended>"

    def _repr_html_(self) -> str:
        return profile_table(trace_of(self), self.rows(), by="kernel", limit=20).html()


def trace_of(profile: Profile) -> Trace:
    """Give a stopped profile's trace, with this machine's roofline if it was recorded here.

    The roofline is measured now, when it is first needed, so that measuring it is never part of a profile.
    """
    trace = profile._finished()
    if profile._is_of_this_machine and not trace.roofline:
        _measure_roofline(trace)
    return trace


def _measure_roofline(trace: Trace) -> None:
    """Set a trace's roofline, measured for the thread count and the precisions of its kernels, if it has any."""
    kernels = [x for x in trace.events if "precision" in x.details]
    if not kernels:
        return
    threads = min(max(x.details["team"] for x in kernels), available_cores())
    precisions = {x.details["precision"] for x in kernels}
    for _ in range(_ROOFLINE_ATTEMPTS):
        trace.roofline = roofline.measure(threads, precisions)
        if not any(row.limit == COMPUTE_BOUND and (row.roofline or 0) > 1 for row in rows_of(trace)):
            break
        roofline.forget_peaks()  # A kernel beat the peak, so something else was running while that was measured.


def _add_arena_counter(trace: Trace) -> None:
    """Add to a trace a counter of the arena's live bytes over time, summed over concurrent calls."""
    calls = {x.correlation: x for x in trace.events if x.kind is Kind.CALL}
    live_by_call: dict[int, int] = {}
    changes = []  # Each is a time, and by how many bytes the total changes then.
    for event in trace.events:
        if "live_bytes" in event.details and event.correlation in calls:
            live = event.details["live_bytes"]
            changes.append((event.start, live - live_by_call.get(event.correlation, 0)))
            live_by_call[event.correlation] = live
    for correlation, live in live_by_call.items():
        changes.append((calls[correlation].end, -live))

    total = 0.0
    points = []
    for moment, change in sorted(changes):
        if change:
            total += change
            points.append((moment, total))
    if points:
        trace.counters[None, "live arena bytes"] = points


def _limits_from(settings: dict[str, Any]) -> Limits:
    known = [field.name for field in dataclasses.fields(Limits)]
    if unknown := list(settings.keys() - known):
        raise OptionError(f"There is no limit {unknown[0]!r}. The limits are {', '.join(known)}.")
    return Limits(**settings)


def profile(**limits: int) -> Profile:
    """Make a profile, which starts recording when its `with` block is entered.

    Args:
        limits: `max_callback_api_events`, `max_activity_api_events`, `max_annotation_strings` and `num_gpus`.
    """
    return Profile(_limits_from(limits))


def load_profile(path: files.Path, **limits: int) -> Profile:
    """Open a profile of ours in either format, or a trace of PyTorch's, to which `limits` apply."""
    name = os.fspath(path)
    checked_limits = _limits_from(limits)
    return Profile(checked_limits, load_trace(name, checked_limits))


def merge_profiles(profiles: Sequence[Profile | files.Path]) -> Profile:
    """Merge the ranks' profiles, or their files, into one timeline. Give them in the order of the ranks."""
    if (
        not isinstance(profiles, list | tuple)
        or not profiles
        or not all(isinstance(x, Profile | str | os.PathLike) for x in profiles)
    ):
        raise OptionError("merge_profiles takes a list of profiles, or of their paths.")
    loaded = (x if isinstance(x, Profile) else load_profile(x) for x in profiles)
    return Profile(Limits(), merge_traces([trace_of(x) for x in loaded]))
