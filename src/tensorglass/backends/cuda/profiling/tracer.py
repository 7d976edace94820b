"""Feeds GPUs' events to the collector: from CUPTI, or where that can't be had, from a CUDA event around each step."""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorglass.backends.cuda.driver import DeviceDriver
from tensorglass.backends.cuda.profiling.cupti import Activity, Cupti, PmSampler, Unavailable
from tensorglass.events.collector import NO_LIMIT, Collector
from tensorglass.events.events import Event, Kind
from tensorglass.system import clock

# Is given a step's number, and entered around that step's launches.
StepWatch = Callable[[int], contextlib.AbstractContextManager[Any]]


class StepLabel(NamedTuple):
    """What a profile says of one step."""

    kind: Kind
    name: str
    details: Mapping[str, Any]


_numbers = itertools.count(1)
# A launch that is no part of our calls keeps CUPTI's correlation id, moved past any of ours.
_FOREIGN = 1 << 40


class _Launch(NamedTuple):
    call: Event
    step: StepLabel | None


class _Here(threading.local):
    """What this thread is in the middle of."""

    call: Event | None = None
    step: StepLabel | None = None
    entered = 0


class GpuTracer:
    """It starts with the profile's first call on a GPU, so that a profile of the CPU never touches CUDA."""

    def __init__(self, collector: Collector) -> None:
        self.number, self._collector, self._here = next(_numbers), collector, _Here()
        self._cupti: Cupti | None = None
        self._drivers: dict[int, DeviceDriver] = {}
        self._samplers: list[PmSampler] = []
        self._origins: dict[int, tuple[Any, int]] = {}  # For each device, a CUDA event and the host's time at it.
        self._clocks: list[tuple[int, int]] = []  # CUPTI's time and the host's, at the start and at the end.
        self._launches: dict[int, _Launch] = {}
        self._nodes: dict[int, StepLabel] = {}
        self._starting, self._has_ended = threading.Lock(), False

    @contextlib.contextmanager
    def call(self, driver: DeviceDriver, call: Event, steps: Sequence[StepLabel]) -> Iterator[tuple[StepWatch, bool]]:
        with self._starting:
            if driver.device not in self._drivers and not self._has_ended:
                self._attach(driver)
        self._here.call = call
        try:
            watch = self._label if self._cupti or self._has_ended else functools.partial(self._time, driver, call)
            yield (lambda number: watch(steps[number])), self._cupti is not None
        finally:
            self._here.call = None

    def finish(self) -> None:
        """Before the collector ends."""
        with self._starting:
            self._has_ended = True
        for driver in self._drivers.values():
            driver.synchronize()
        if self._cupti:
            self._read_clocks(self._cupti)
            self._collector.drop("CUPTI's buffers were full", self._cupti.close())
        for sampler in self._samplers:
            try:
                samples, lost = sampler.close()
            except Unavailable as reason:
                self._collector.trace.notes.append(f"The GPU's counters were lost: {reason}.")
                continue
            ranges = [x._replace(start=self._on_host(x.start), end=self._on_host(x.end)) for x in samples.ranges]
            self._collector.add_samples(dataclasses.replace(samples, ranges=ranges))
            self._collector.lose("samples of the GPU's counters", lost)

    def _attach(self, driver: DeviceDriver) -> None:
        notes = self._collector.trace.notes
        if not self._drivers:
            try:
                self._cupti = Cupti(self)
                self._read_clocks(self._cupti)
            except Unavailable as reason:
                notes.append(f"No CUPTI: {reason}. Steps are timed with CUDA events, and no graph is replayed.")
        self._drivers[driver.device] = driver
        if not self._cupti:
            driver.wait_for(origin := driver.mark())
            self._origins[driver.device] = origin, clock.now()
            return
        try:
            self._samplers.append(PmSampler(driver.device))
        except Unavailable as reason:
            notes.append(f"No counters for GPU {driver.device}: {reason}.")

    @contextlib.contextmanager
    def _label(self, step: StepLabel) -> Iterator[None]:
        self._here.step = step
        try:
            yield
        finally:
            self._here.step = None

    @contextlib.contextmanager
    def _time(self, driver: DeviceDriver, call: Event, step: StepLabel) -> Iterator[None]:
        first, stream, (origin, start) = driver.mark(), driver.stream(), self._origins[driver.device]
        yield
        last = driver.mark()

        def decode() -> Iterator[Event]:
            driver.wait_for(last)
            begin, end = (start + driver.nanoseconds_between(origin, x) for x in (first, last))
            yield Event(
                step.kind, step.name, begin, end, stream, driver.device, call.correlation, call.scope, step.details
            )

        self._collector.add_activity_buffer(1, decode)

    def _read_clocks(self, cupti: Cupti) -> None:
        """The quickest of a few readings is the most exact."""
        readings = [(clock.now(), cupti.timestamp(), clock.now()) for _ in range(5)]
        before, theirs, after = min(readings, key=lambda x: x[2] - x[0])
        self._clocks.append((theirs, (before + after) // 2))

    def _on_host(self, time: int) -> int:
        (first, start), (last, end) = self._clocks[0], self._clocks[-1]
        return start + (time - first) * max(end - start, 1) // max(last - first, 1)

    def _has_room(self) -> bool:
        limit = self._collector.limits.max_annotation_strings
        if is_full := limit != NO_LIMIT and len(self._launches) + len(self._nodes) >= limit:
            self._collector.lose(f"annotations past max_annotation_strings={limit}", 1)
        return not is_full

    def on_launch(self, name: str, correlation: int, is_entry: bool) -> None:
        here = self._here
        if is_entry:
            here.entered = clock.now()
            if here.call and self._has_room():
                self._launches[correlation] = _Launch(here.call, here.step)
        elif here.entered:
            own, scope = (here.call.correlation, here.call.scope) if here.call else (_FOREIGN + correlation, ())
            line, details = threading.get_native_id(), {"cupti_correlation": correlation}
            self._collector.add_event(
                Event(Kind.LAUNCH, name, here.entered, clock.now(), line, None, own, scope, details)
            )

    def on_node(self, node: int, original: int | None) -> None:
        label = self._here.step if original is None else self._nodes.get(original)
        if label and self._has_room():
            self._nodes[node] = label

    def on_buffer(self, activities: list[Activity]) -> None:
        self._collector.add_activity_buffer(len(activities), lambda: map(self._event, activities))

    def _event(self, x: Activity) -> Event:
        launch, details = self._launches.get(x.correlation), dict[str, Any](cupti_correlation=x.correlation)
        step = self._nodes.get(x.graph_node) or (launch.step if launch else None)
        details |= step.details if step else {"bytes": x.bytes} if x.bytes else {}
        own, scope = (launch.call.correlation, launch.call.scope) if launch else (_FOREIGN + x.correlation, ())
        start, end = self._on_host(x.start), self._on_host(x.end)
        return Event(x.kind, x.name, start, end, x.stream, x.device, own, scope, details, x.graph_node)
