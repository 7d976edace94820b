"""The only place that calls NVIDIA's `cupti-python`. It hands on plain values."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from tensorglass.events.events import Kind, SamplerRange, Samples

BUFFER_BYTES = 4 << 20
LAUNCHES = (
    *("cuLaunchKernel", "cuLaunchKernelEx", "cuLaunchCooperativeKernel", "cuGraphLaunch", "cuMemcpyAsync"),
    *("cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemsetD8Async"),
)
METRICS = ("gr__cycles_active.avg", "sm__cycles_active.avg", "sm__inst_executed_realtime.avg.per_cycle_active")
SAMPLE_NANOSECONDS, SAMPLE_BUFFER_BYTES, MAX_SAMPLES = 100_000, 64 << 20, 1 << 14

_REASONS = {
    "ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED": "another profiler holds it",
    "ERROR_INSUFFICIENT_PRIVILEGES": "this user lacks the permission",
    "ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES": "this user lacks the permission",
}


class Unavailable(Exception):
    """The message says why."""


class Activity(NamedTuple):
    """Its times are on CUPTI's clock."""

    kind: Kind
    name: str
    start: int
    end: int
    device: int
    stream: int
    correlation: int
    graph_node: int
    bytes: int


class Listener(Protocol):
    """All but `on_buffer` are called on the thread that made the CUDA call."""

    def on_launch(self, name: str, correlation: int, is_entry: bool) -> None: ...
    def on_node(self, node: int, original: int | None) -> None: ...
    def on_buffer(self, activities: list[Activity]) -> None: ...


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Unavailable(f"the package cupti-python is missing or incomplete ({error})") from None


def _reason(api: Any, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return _REASONS["ERROR_INSUFFICIENT_PRIVILEGES"]
    known = {getattr(api.Result, name): reason for name, reason in _REASONS.items()}
    return known.get(getattr(error, "status", None)) or str(error).partition("\n")[0]


class Cupti:
    """It traces every GPU of the process, from when it is made until `close`."""

    def __init__(self, listener: Listener) -> None:
        with _importing():
            import cupti.cupti as api
        self._api = api
        self._listener, self._undo = listener, contextlib.ExitStack()
        kinds = api.ActivityKind
        self._kinds = {kinds.CONCURRENT_KERNEL: "", kinds.MEMCPY: "memcpy", kinds.MEMSET: "memset"}
        self.timestamp: Callable[[], int] = api.get_timestamp
        try:
            subscriber = api.subscribe(self._on_callback, None)
            self._undo.callback(api.unsubscribe, subscriber)
            for name in LAUNCHES:
                api.enable_callback(1, subscriber, api.CallbackDomain.DRIVER_API, api.driver_api_trace_cbid[name])
            for event in api.CallbackIdResource.GRAPHNODE_CREATED, api.CallbackIdResource.GRAPHNODE_CLONED:
                api.enable_callback(1, subscriber, api.CallbackDomain.RESOURCE, event)
            api.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), self._on_buffer)
            for kind in self._kinds:
                api.activity_enable(kind)
                self._undo.callback(api.activity_disable, kind)
        except (api.cuptiError, RuntimeError, OSError) as error:
            with contextlib.suppress(api.cuptiError):
                self._undo.close()
            raise Unavailable(_reason(api, error)) from None

    def close(self) -> int:
        """Hands over the last buffers. Returns how many records CUPTI had no room for."""
        with self._undo:
            self._api.activity_flush_all(self._api.ActivityFlag.FLUSH_FORCED)
            self._api.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped := ctypes.c_size_t()))
        return dropped.value

    def _on_callback(self, _: Any, domain: int, event: int, data: Any) -> None:
        api = self._api
        if domain == api.CallbackDomain.DRIVER_API:
            self._listener.on_launch(
                data.function_name, data.correlation_id, data.callback_site == api.ApiCallbackSite.API_ENTER
            )
        elif domain == api.CallbackDomain.RESOURCE:
            graph = data if isinstance(data, api.GraphData) else api.GraphData.from_ptr(data.resource_descriptor)
            is_clone = event == api.CallbackIdResource.GRAPHNODE_CLONED
            self._listener.on_node(
                api.get_graph_node_id(graph.node), api.get_graph_node_id(graph.original_node) if is_clone else None
            )

    def _on_buffer(self, records: Iterable[Any]) -> None:
        """A record may not outlive this call, so its fields are copied."""
        self._listener.on_buffer([self._activity(x) for x in records if x.kind in self._kinds])

    def _activity(self, x: Any) -> Activity:
        kind, name, size = (Kind.COPY, copy, x.bytes) if (copy := self._kinds[x.kind]) else (Kind.KERNEL, x.name, 0)
        return Activity(kind, name, x.start, x.end, x.device_id, x.stream_id, x.correlation_id, x.graph_node_id, size)


class PmSampler:
    """One GPU's performance counters, at a fixed interval."""

    def __init__(self, device: int) -> None:
        with _importing():
            import cupti.cupti as api
            from cupti import pm_sampling
        self._api = api
        self._device = device
        self._collector = pm_sampling.Collector(device_index=device)
        with contextlib.ExitStack() as undo:
            try:
                self._collector.enable()
                undo.callback(self._collector.disable)
                self._collector.configure(
                    metrics=list(METRICS),
                    hardware_buffer_size=SAMPLE_BUFFER_BYTES,
                    sampling_interval=SAMPLE_NANOSECONDS,
                )
                self._collector.start()
            except (self._api.cuptiError, RuntimeError, OSError, ValueError, MemoryError) as error:
                raise Unavailable(_reason(self._api, error)) from None
            undo.pop_all()

    def close(self) -> tuple[Samples, int]:
        """The samples on CUPTI's clock, and how many more there were."""
        try:
            self._collector.stop()
            data = self._collector.decode(max_samples=MAX_SAMPLES)
            ranges = [
                SamplerRange(n, x.start_timestamp, x.end_timestamp, tuple(x.metric_values)) for n, x in enumerate(data)
            ]
        except (self._api.cuptiError, RuntimeError, MemoryError) as error:
            raise Unavailable(_reason(self._api, error)) from None
        finally:
            self._collector.disable()
        return Samples(METRICS, ranges, self._device), data.num_populated_samples - len(ranges)
