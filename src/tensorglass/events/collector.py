"""Gathers events from threads and devices in bounded memory, and counts all that it can't keep."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tensorglass.errors import OptionError
from tensorglass.events.events import ACTIVITIES, Event, Samples, Scope, Trace
from tensorglass.system.locks import Lock

NO_LIMIT = -1


@dataclass(frozen=True)
class Limits:
    """-1 means no limit. With no callback events at all, activities still get their scopes."""

    max_callback_api_events: int = 1 << 21
    max_activity_api_events: int = 1 << 21
    max_annotation_strings: int = 1 << 20
    num_gpus: int = NO_LIMIT

    def __post_init__(self) -> None:
        for name, limit in dataclasses.asdict(self).items():
            if type(limit) is not int or limit < NO_LIMIT:
                raise OptionError(f"{name} should be a whole number, or -1 for no limit, not {limit!r}.")


class DeviceTracer(Protocol):
    """Feeds a device's events to a collector."""

    def finish(self) -> None:
        """Wait for the device, and hand over the events that are still in its buffers."""


Tracer = TypeVar("Tracer", bound=DeviceTracer)


class Collector:
    """Any thread may add to it. `start` is on the host's clock, and `gpu_start` is the same moment on the GPUs'."""

    def __init__(self, limits: Limits, wall_start: int, start: int, gpu_start: int | None = None) -> None:
        self.limits, self.start, self.offered, self.kept = limits, start, 0, 0
        self.end: int | None = None
        self.lock = Lock()
        self.trace = Trace(wall_start=wall_start)
        self._gpu_start = start if gpu_start is None else gpu_start
        self._room = {name: math.inf if n == NO_LIMIT else n for name, n in dataclasses.asdict(limits).items()}
        self._events: list[Event] = []
        self._buffers: list[Callable[[], Iterable[Event]]] = []
        self._samples: list[Samples] = []
        # The scope of each launch by its correlation id, and of each node of a GPU graph when it was made.
        self._annotations: dict[tuple[bool, int], Scope] = {}
        self._dropped, self._lost = Counter[str](), Counter[str]()
        self._tracers: dict[Callable[[Collector], Any], Any] = {}
        self._takes_tracers = True

    def tracer(self, kind: Callable[["Collector"], Tracer]) -> Tracer | None:
        """Give the tracer of that kind, which is made on first use. There is none once the tracers have finished."""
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

    def add_event(self, event: Event) -> None:
        with self.lock.held:
            if self._take("max_activity_api_events" if event.kind in ACTIVITIES else "max_callback_api_events", 1):
                self._events.append(event)

    def add_activity_buffer(self, count: int, decode: Callable[[], Iterable[Event]]) -> bool:
        """Raw records, which are decoded only once tracing has ended. They are kept whole or not at all."""
        with self.lock.held:
            if kept := self._take("max_activity_api_events", count):
                self._buffers.append(decode)
            return bool(kept)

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
        """For events that were lost before they got here."""
        with self.lock.held:
            self.offered += count
            self._dropped[reason] += count

    def lose(self, what: str, count: int) -> None:
        """For what was lost and is no event."""
        with self.lock.held:
            self._lost[what] += count

    def _take(self, limit: str, count: int) -> int:
        if self.end is not None:
            return 0
        kept = count * (count <= self._room[limit])
        self.kept += kept
        self._room[limit] -= kept
        self.offered += count
        if kept < count:
            self._dropped[f"past {limit}={getattr(self.limits, limit)}"] += count - kept
        return kept

    def finish(self, end: int) -> Trace:
        """Decode, label and order the events. One that crosses the window's edge is clipped to it."""
        with self.lock.held:
            self.end = end
        trace, decoded = self.trace, (decode() for decode in self._buffers)
        trace.duration = end - self.start
        for event in itertools.chain(self._events, *decoded):
            origin = self.start if event.device is None else self._gpu_start
            first, last = event.start - origin, event.end - origin
            if last < first:
                self._dropped["they end before they start"] += 1
            elif last < 0 or first > trace.duration:
                self._dropped["outside the profile's window"] += 1
            elif event.device is not None and not 0 <= event.device < self._room["num_gpus"]:
                self._dropped["on a device whose number is negative or past num_gpus"] += 1
            else:
                labels = self._annotations
                scope = (
                    event.scope or labels.get((True, event.graph_node)) or labels.get((False, event.correlation), ())
                )
                trace.events.append(event._replace(start=max(first, 0), end=min(last, trace.duration), scope=scope))
        trace.events.sort(key=lambda event: (event.start, -event.end))
        for samples in self._samples:
            self._plot(samples)
        trace.dropped, trace.lost = dict(+self._dropped), dict(+self._lost)
        self._events, self._buffers, self._annotations = [], [], {}
        return trace

    def _plot(self, samples: Samples) -> None:
        origin = self.start if samples.device is None else self._gpu_start
        for span in samples.ranges:
            for metric, value in zip(samples.metrics, span.values, strict=True):
                if math.isfinite(value):
                    time = min(max(span.start - origin, 0), self.trace.duration)
                    self.trace.counters.setdefault((samples.device, metric), []).append((time, value))
                else:
                    self._lost[f"samples of {metric} that were NaN"] += 1
