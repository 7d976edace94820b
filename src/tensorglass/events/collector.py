"""Gathers profile events from threads and devices in bounded memory, and counts those that it has to drop."""

import dataclasses
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tensorglass.errors import OptionError
from tensorglass.events.events import ACTIVITIES, Event, Samples, Scope, Trace
from tensorglass.system.locks import Lock

NO_LIMIT = -1
_CALLBACKS = "max_callback_api_events"
_ACTIVITIES = "max_activity_api_events"


@dataclass(frozen=True)
class Limits:
    """Caps on the events, annotations and GPUs that one profile records. -1 means no limit.

    Activities get their scopes even if no callback events are kept.
    """

    max_callback_api_events: int = 1 << 21
    max_activity_api_events: int = 1 << 21
    max_annotation_strings: int = 1 << 20
    num_gpus: int = NO_LIMIT

    def __post_init__(self) -> None:
        for name, limit in dataclasses.asdict(self).items():
            if type(limit) is not int or limit < NO_LIMIT:
                raise OptionError(f"{name} should be a whole number, or -1 for no limit, not {limit!r}.")


class LazyCall(Protocol):
    """A call that only notes its facts while it runs. The collector asks for its events as late as it can."""

    start: int
    end: int  # Zero until it has ended.
    max_activities: int

    def report(self, to: "Collector", end: int) -> None:
        """Add one callback event that ends at the time `end`, and up to `max_activities` activities."""


class DeviceTracer(Protocol):
    """A source of one device's events, which feeds them to a collector."""

    def finish(self) -> None:
        """Wait for the device, and hand over the events that are still in its buffers."""


Tracer = TypeVar("Tracer", bound=DeviceTracer)


class Collector:
    """A thread-safe store for the events of one profile, which `finish` turns into a `Trace`.

    The profile starts at `start` on the host's clock, at `gpu_start` on the GPUs' and at `wall_start` since the epoch.
    """

    def __init__(self, limits: Limits, wall_start: int, start: int, gpu_start: int | None = None) -> None:
        self.limits = limits
        self.start = start
        # How many events have been reported, and how many of those were within the limits.
        self.offered = 0
        self.kept = 0
        self.end: int | None = None
        self.lock = Lock()
        self.trace = Trace(wall_start=wall_start)
        self._gpu_start = start if gpu_start is None else gpu_start
        # What is left of each limit, by its name.
        self._room = {name: math.inf if n == NO_LIMIT else n for name, n in dataclasses.asdict(limits).items()}
        self._events: list[Event] = []
        self._buffers: list[Callable[[], Iterable[Event]]] = []
        self._samples: list[Samples] = []
        # A call appends itself to this when it starts, for which it needs no lock.
        self.started_calls: deque[LazyCall] = deque()
        self._running_calls: list[LazyCall] = []
        # The ended calls that are yet to report, each with its end and the room for activities that is held for it.
        self._postponed: deque[tuple[LazyCall, int, int]] = deque()
        self._is_catching_up = False
        # The scope of each launch by its correlation id, and of each node of a GPU graph when it was made.
        self._annotations: dict[tuple[bool, int], Scope] = {}
        self._dropped = Counter[str]()
        self._lost = Counter[str]()
        self._tracers: dict[Callable[[Collector], Any], Any] = {}
        self._takes_tracers = True

    def tracer(self, kind: Callable[["Collector"], Tracer]) -> Tracer | None:
        """Return the device tracer that `kind` makes, creating it on first use, or None after `finish_tracers`."""
        with self.lock.held:
            if self._takes_tracers and kind not in self._tracers:
                self._tracers[kind] = kind(self)
            return self._tracers[kind] if self._takes_tracers else None

    def finish_tracers(self) -> None:
        """Have each device hand over its last events. This comes before the collector ends."""
        with self.lock.held:
            self._takes_tracers = False
        while self._tracers:
            self._tracers.popitem()[1].finish()

    def take_ended_calls(self, cut: int | None = None) -> None:
        """Charge the calls that have ended to the limits. Given a time `cut`, every call ends by then."""
        with self.lock.held:
            calls = self._running_calls
            self._running_calls = []
            while self.started_calls:
                calls.append(self.started_calls.popleft())
            for call in calls:
                end = call.end
                if cut is None and not end:
                    self._running_calls.append(call)
                elif cut is None:
                    self._take_call(call, end)
                elif call.start <= cut:
                    self._take_call(call, min(end or cut, cut))

    def _take_call(self, call: LazyCall, end: int) -> None:
        """Hold room for all the events that a call may have, or else have it report now.

        Its report is then made only when the room or the trace is needed, and the same events are kept either way.
        """
        room = self._room
        activities = call.max_activities
        while not room[_CALLBACKS] or room[_ACTIVITIES] < activities:
            if not self._postponed:
                call.report(self, end)
                return
            self._make_oldest_report()
        room[_CALLBACKS] -= 1
        room[_ACTIVITIES] -= activities
        self._postponed.append((call, end, activities))

    def _make_oldest_report(self) -> None:
        call, end, max_activities = self._postponed.popleft()
        self._room[_CALLBACKS] += 1
        self._room[_ACTIVITIES] += max_activities
        self._is_catching_up = True
        try:
            call.report(self, end)
        finally:
            self._is_catching_up = False

    def add_event(self, event: Event) -> None:
        with self.lock.held:
            if self._admit(_ACTIVITIES if event.kind in ACTIVITIES else _CALLBACKS, 1):
                self._events.append(event)

    def add_activity_buffer(self, count: int, decode: Callable[[], Iterable[Event]]) -> bool:
        """Add a buffer of `count` raw activity records, and return whether it was kept. It is never kept in part.

        `decode` turns the records into events, and is called only once tracing has ended.
        """
        with self.lock.held:
            kept = self._admit(_ACTIVITIES, count)
            if kept:
                self._buffers.append(decode)
            return kept

    def annotate(self, number: int, scope: Scope, is_graph_node: bool = False) -> None:
        """Label the activities that have this correlation id, or that replay this node of a graph."""
        with self.lock.held:
            if len(self._annotations) < self._room["max_annotation_strings"]:
                self._annotations[is_graph_node, number] = scope
            else:
                self._lost[f"annotations past max_annotation_strings={self.limits.max_annotation_strings}"] += 1

    def add_samples(self, samples: Samples) -> None:
        self._samples.append(samples)

    def drop(self, reason: str, count: int) -> None:
        """Record that `count` events were dropped for `reason` before they reached the collector."""
        with self.lock.held:
            self.offered += count
            self._dropped[reason] += count

    def lose(self, what: str, count: int) -> None:
        """Record the loss of `count` things other than events, such as annotations or samples."""
        with self.lock.held:
            self._lost[what] += count

    def _admit(self, limit: str, count: int) -> bool:
        """Charge `count` events to the named limit and return True, or drop them all if they don't fit."""
        if not count or (self.end is not None and not self._is_catching_up):
            return False
        while self._postponed and count > self._room[limit]:
            self._make_oldest_report()
        self.offered += count
        if count > self._room[limit]:
            self._dropped[f"past {limit}={getattr(self.limits, limit)}"] += count
            return False
        self.kept += count
        self._room[limit] -= count
        return True

    def finish(self, end: int) -> Trace:
        """End the profile at the time `end`, and return its trace, with the events decoded, labelled and sorted."""
        with self.lock.held:
            self.end = end
            while self._postponed:
                self._make_oldest_report()
        trace = self.trace
        trace.duration = end - self.start
        decoded = [decode() for decode in self._buffers]
        for event in itertools.chain(self._events, *decoded):
            self._add_to_trace(event)
        trace.events.sort(key=lambda event: (event.start, -event.end))
        for samples in self._samples:
            self._add_counters(samples)
        # A counter's unary plus removes the reasons whose count is zero.
        trace.dropped = dict(+self._dropped)
        trace.lost = dict(+self._lost)
        self._events = []
        self._buffers = []
        self._annotations = {}
        return trace

    def _add_to_trace(self, event: Event) -> None:
        """Add an event to the trace, in the trace's time and clipped to its window, or count why it is dropped."""
        origin = self.start if event.device is None else self._gpu_start
        start = event.start - origin
        end = event.end - origin
        duration = self.trace.duration
        if end < start:
            self._dropped["they end before they start"] += 1
        elif end < 0 or start > duration:
            self._dropped["outside the profile's window"] += 1
        elif event.device is not None and not 0 <= event.device < self._room["num_gpus"]:
            self._dropped["on a device whose number is negative or past num_gpus"] += 1
        else:
            scope = (
                event.scope
                or self._annotations.get((True, event.graph_node))
                or self._annotations.get((False, event.correlation), ())
            )
            self.trace.events.append(event._replace(start=max(start, 0), end=min(end, duration), scope=scope))

    def _add_counters(self, samples: Samples) -> None:
        """Append the samples to the trace's counter series, and count those that are not finite as lost."""
        origin = self.start if samples.device is None else self._gpu_start
        for span in samples.ranges:
            for metric, value in zip(samples.metrics, span.values, strict=True):
                if math.isfinite(value):
                    time = min(max(span.start - origin, 0), self.trace.duration)
                    self.trace.counters.setdefault((samples.device, metric), []).append((time, value))
                else:
                    self._lost[f"samples of {metric} that were NaN"] += 1
