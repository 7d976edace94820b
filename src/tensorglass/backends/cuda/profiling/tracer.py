"""Feeds GPU events to the profile's collector, from CUPTI or, failing that, from CUDA events around each step."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorglass.backends.cuda.driver import DeviceDriver
from tensorglass.backends.cuda.profiling.cupti import Activity, Cupti, CuptiUnavailable, PmSampler
from tensorglass.events.collector import NO_LIMIT, Collector
from tensorglass.events.events import Event, Kind, Scope
from tensorglass.system import clock

# Takes a step's number, and gives a context manager to enter around that step's launches.
StepWatch = Callable[[int], contextlib.AbstractContextManager[Any]]


class StepLabel(NamedTuple):
    """The kind, name and details under which a profile shows one step."""

    kind: Kind
    name: str
    details: Mapping[str, Any]


_tracer_numbers = itertools.count(1)
# A launch that is no part of our calls keeps CUPTI's correlation id, moved past any of ours.
_FOREIGN_CORRELATION_BASE = 1 << 40


class _LaunchOrigin(NamedTuple):
    """The engine call, and the step if there was one, that made a CUDA launch."""

    call: Event
    step: StepLabel | None


class _GpuThreadState(threading.local):
    """The engine call and the step that this thread is in, and the time when it last entered a launch function."""

    call: Event | None = None
    step: StepLabel | None = None
    launch_start = 0


def _correlation_and_scope(call: Event | None, cupti_correlation: int) -> tuple[int, Scope]:
    """Return an event's correlation id and scope: those of the engine call that caused it, if `call` is not None."""
    if call:
        return call.correlation, call.scope
    return _FOREIGN_CORRELATION_BASE + cupti_correlation, ()


class GpuTracer:
    """Records GPU work for one profile, and attributes each kernel and copy to the call and the step that launched it.

    It starts with the profile's first call on a GPU, so that a profile of the CPU never touches CUDA. It is also
    the `CuptiListener`.
    """

    def __init__(self, collector: Collector) -> None:
        self.number = next(_tracer_numbers)
        self._collector = collector
        self._thread = _GpuThreadState()
        self._cupti: Cupti | None = None
        self._drivers: dict[int, DeviceDriver] = {}
        self._samplers: list[PmSampler] = []
        self._time_origins: dict[int, tuple[Any, int]] = {}  # For each device, a CUDA event and the host's time at it.
        self._clock_pairs: list[tuple[int, int]] = []  # CUPTI's time and the host's, at the start and at the end.
        self._launches: dict[int, _LaunchOrigin] = {}  # By CUPTI's correlation id.
        self._graph_nodes: dict[int, StepLabel] = {}
        self._attach_lock = threading.Lock()
        self._has_ended = False

    @contextlib.contextmanager
    def call(self, driver: DeviceDriver, call: Event, steps: Sequence[StepLabel]) -> Iterator[tuple[StepWatch, bool]]:
        """Attribute the GPU work that this thread launches in the `with` block to the engine call `call`.

        Yields the hook to enter around each step, and whether kernels inside a CUDA graph are seen, which takes CUPTI.
        """
        with self._attach_lock:
            if driver.device not in self._drivers and not self._has_ended:
                self._attach(driver)
        needs_cuda_events = not self._cupti and not self._has_ended

        def watch(number: int) -> contextlib.AbstractContextManager[None]:
            if needs_cuda_events:
                return self._time_with_cuda_events(driver, call, steps[number])
            return self._label_launches(steps[number])

        self._thread.call = call
        try:
            yield watch, self._cupti is not None
        finally:
            self._thread.call = None

    def finish(self) -> None:
        """Wait for the GPUs, stop tracing, and give the last events and samples to the collector before it ends."""
        with self._attach_lock:
            self._has_ended = True
        for driver in self._drivers.values():
            driver.synchronize()
        if self._cupti:
            self._read_clocks(self._cupti)
            self._collector.drop("CUPTI's buffers were full", self._cupti.close())
        for sampler in self._samplers:
            try:
                samples, lost = sampler.close()
            except CuptiUnavailable as reason:
                self._collector.trace.notes.append(f"The GPU's counters were lost: {reason}.")
                continue
            ranges = [x._replace(start=self._host_time(x.start), end=self._host_time(x.end)) for x in samples.ranges]
            self._collector.add_samples(dataclasses.replace(samples, ranges=ranges))
            self._collector.lose("samples of the GPU's counters", lost)

    def _attach(self, driver: DeviceDriver) -> None:
        """Start tracing a GPU that this profile has not seen before. The first one also starts CUPTI."""
        notes = self._collector.trace.notes
        if not self._drivers:
            try:
                self._cupti = Cupti(self)
                self._read_clocks(self._cupti)
            except CuptiUnavailable as reason:
                notes.append(f"No CUPTI: {reason}. Steps are timed with CUDA events, and no graph is replayed.")
        self._drivers[driver.device] = driver
        if not self._cupti:
            origin = driver.mark()
            driver.wait_for(origin)
            self._time_origins[driver.device] = (origin, clock.now())
            return
        try:
            self._samplers.append(PmSampler(driver.device))
        except CuptiUnavailable as reason:
            notes.append(f"No counters for GPU {driver.device}: {reason}.")

    @contextlib.contextmanager
    def _label_launches(self, step: StepLabel) -> Iterator[None]:
        """Attribute the launches and graph nodes that CUPTI reports from this thread to `step`."""
        self._thread.step = step
        try:
            yield
        finally:
            self._thread.step = None

    @contextlib.contextmanager
    def _time_with_cuda_events(self, driver: DeviceDriver, call: Event, step: StepLabel) -> Iterator[None]:
        """Time a step with a CUDA event on each side. The collector reads them later, so the call does not wait."""
        before = driver.mark()
        stream = driver.stream()
        origin, origin_time = self._time_origins[driver.device]
        yield
        after = driver.mark()

        def decode() -> Iterator[Event]:
            """Wait for the step to finish, and yield its event."""
            driver.wait_for(after)
            yield Event(
                kind=step.kind,
                name=step.name,
                start=origin_time + driver.nanoseconds_between(origin, before),
                end=origin_time + driver.nanoseconds_between(origin, after),
                line=stream,
                device=driver.device,
                correlation=call.correlation,
                scope=call.scope,
                details=step.details,
            )

        self._collector.add_activity_buffer(1, decode)

    def _read_clocks(self, cupti: Cupti) -> None:
        """Record CUPTI's time and the host's at one moment, from the quickest and so most exact of a few readings."""
        readings = [(clock.now(), cupti.timestamp(), clock.now()) for _ in range(5)]
        before, cupti_time, after = min(readings, key=lambda reading: reading[2] - reading[0])
        self._clock_pairs.append((cupti_time, (before + after) // 2))

    def _host_time(self, cupti_time: int) -> int:
        """Convert a time on CUPTI's clock to the host's, by interpolating between the first and last readings."""
        cupti_start, host_start = self._clock_pairs[0]
        cupti_end, host_end = self._clock_pairs[-1]
        host_elapsed = max(host_end - host_start, 1)
        cupti_elapsed = max(cupti_end - cupti_start, 1)
        return host_start + (cupti_time - cupti_start) * host_elapsed // cupti_elapsed

    def _has_room(self) -> bool:
        """Tell whether the profile's limit allows labelling one more launch or graph node. If not, count a loss."""
        limit = self._collector.limits.max_annotation_strings
        if limit != NO_LIMIT and len(self._launches) + len(self._graph_nodes) >= limit:
            self._collector.lose(f"annotations past max_annotation_strings={limit}", 1)
            return False
        return True

    def on_launch(self, name: str, correlation: int, is_entry: bool) -> None:
        """On entry to a launch, note which call and step it belongs to. On exit, record its time on the host."""
        thread = self._thread
        if is_entry:
            thread.launch_start = clock.now()
            if thread.call and self._has_room():
                self._launches[correlation] = _LaunchOrigin(thread.call, thread.step)
        elif thread.launch_start:
            event_correlation, scope = _correlation_and_scope(thread.call, correlation)
            event = Event(
                kind=Kind.LAUNCH,
                name=name,
                start=thread.launch_start,
                end=clock.now(),
                line=threading.get_native_id(),
                correlation=event_correlation,
                scope=scope,
                details={"cupti_correlation": correlation},
            )
            self._collector.add_event(event)

    def on_node(self, node: int, original: int | None) -> None:
        """Label a new graph node with the step that is being captured, or a clone with its original's label."""
        label = self._thread.step if original is None else self._graph_nodes.get(original)
        if label and self._has_room():
            self._graph_nodes[node] = label

    def on_buffer(self, activities: list[Activity]) -> None:
        self._collector.add_activity_buffer(len(activities), lambda: map(self._event, activities))

    def _event(self, activity: Activity) -> Event:
        """Turn a kernel or a copy that CUPTI recorded into a profile's event, with the details of its step."""
        launch = self._launches.get(activity.correlation)
        step = self._graph_nodes.get(activity.graph_node)
        if step is None and launch:
            step = launch.step
        details: dict[str, Any] = {"cupti_correlation": activity.correlation}
        if step:
            details.update(step.details)
        elif activity.bytes:
            details["bytes"] = activity.bytes
        correlation, scope = _correlation_and_scope(launch.call if launch else None, activity.correlation)
        return Event(
            kind=activity.kind,
            name=activity.name,
            start=self._host_time(activity.start),
            end=self._host_time(activity.end),
            line=activity.stream,
            device=activity.device,
            correlation=correlation,
            scope=scope,
            details=details,
            graph_node=activity.graph_node,
        )
