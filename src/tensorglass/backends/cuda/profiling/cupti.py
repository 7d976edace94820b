"""Wraps NVIDIA's `cupti-python`, which nothing else calls, and turns its records into plain Python values."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from tensorglass.events.events import Kind, SamplerRange, Samples

BUFFER_BYTES = 4 << 20
# The functions of the CUDA driver that queue work on a GPU.
LAUNCHES = (
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuLaunchCooperativeKernel",
    "cuGraphLaunch",
    "cuMemcpyAsync",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemsetD8Async",
)
METRICS = ("gr__cycles_active.avg", "sm__cycles_active.avg", "sm__inst_executed_realtime.avg.per_cycle_active")
SAMPLE_NANOSECONDS = 100_000
SAMPLE_BUFFER_BYTES = 64 << 20
MAX_SAMPLES = 1 << 14

_REASONS = {
    "ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED": "another profiler holds it",
    "ERROR_INSUFFICIENT_PRIVILEGES": "this user lacks the permission",
    "ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES": "this user lacks the permission",
}


class CuptiUnavailable(Exception):
    """Raised when CUPTI's tracing or sampling can't be used. The message is the reason, for a profile's notes."""


class Activity(NamedTuple):
    """One kernel, copy or memset that ran on a GPU. Its times are nanoseconds on CUPTI's clock."""

    kind: Kind
    name: str
    start: int
    end: int
    device: int
    stream: int
    correlation: int
    graph_node: int
    bytes: int


class CuptiListener(Protocol):
    """The receiver of CUPTI's callbacks. All but `on_buffer` come on the thread that made the CUDA call."""

    def on_launch(self, name: str, correlation: int, is_entry: bool) -> None:
        """Handle the entry to, or the exit from, one of the driver's functions in `LAUNCHES`."""

    def on_node(self, node: int, original: int | None) -> None:
        """Handle a new node of a CUDA graph. If it is a clone, `original` is the node that it copies."""

    def on_buffer(self, activities: list[Activity]) -> None:
        """Handle a batch of records of work that has finished on a GPU."""


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Turn a failed import of `cupti-python` into `CuptiUnavailable`."""
    try:
        yield
    except ImportError as error:
        raise CuptiUnavailable(f"the package cupti-python is missing or incomplete ({error})") from None


def _reason(api: Any, error: Exception) -> str:
    """Put an error from CUPTI into words for the user."""
    if isinstance(error, PermissionError):
        return _REASONS["ERROR_INSUFFICIENT_PRIVILEGES"]
    known = {getattr(api.Result, name): reason for name, reason in _REASONS.items()}
    return known.get(getattr(error, "status", None)) or str(error).partition("\n")[0]


class Cupti:
    """A CUPTI subscription, which reports the launches and activity of all the process's GPUs until it is closed."""

    def __init__(self, listener: CuptiListener) -> None:
        with _importing():
            import cupti.cupti as api
        self._api = api
        self._listener = listener
        self._undo = contextlib.ExitStack()
        kinds = api.ActivityKind
        self._copy_names = {kinds.MEMCPY: "memcpy", kinds.MEMSET: "memset"}
        self._kinds = (kinds.CONCURRENT_KERNEL, *self._copy_names)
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
            raise CuptiUnavailable(_reason(api, error)) from None

    def close(self) -> int:
        """Flush the last records to the listener and unsubscribe. Returns how many records CUPTI had no room for."""
        dropped = ctypes.c_size_t()
        with self._undo:
            self._api.activity_flush_all(self._api.ActivityFlag.FLUSH_FORCED)
            self._api.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
        return dropped.value

    def _on_callback(self, _: Any, domain: int, event: int, data: Any) -> None:
        """Pass a callback for a driver function or for a new graph node on to the listener."""
        api = self._api
        if domain == api.CallbackDomain.DRIVER_API:
            is_entry = data.callback_site == api.ApiCallbackSite.API_ENTER
            self._listener.on_launch(data.function_name, data.correlation_id, is_entry)
        elif domain == api.CallbackDomain.RESOURCE:
            graph = data if isinstance(data, api.GraphData) else api.GraphData.from_ptr(data.resource_descriptor)
            is_clone = event == api.CallbackIdResource.GRAPHNODE_CLONED
            node = api.get_graph_node_id(graph.node)
            original = api.get_graph_node_id(graph.original_node) if is_clone else None
            self._listener.on_node(node, original)

    def _on_buffer(self, records: Iterable[Any]) -> None:
        """Pass a buffer of activity records on to the listener, as copies, since they are valid only in this call."""
        self._listener.on_buffer([self._activity(record) for record in records if record.kind in self._kinds])

    def _activity(self, record: Any) -> Activity:
        """Copy the fields of one of CUPTI's records."""
        is_copy = record.kind in self._copy_names
        return Activity(
            kind=Kind.COPY if is_copy else Kind.KERNEL,
            name=self._copy_names[record.kind] if is_copy else record.name,
            start=record.start,
            end=record.end,
            device=record.device_id,
            stream=record.stream_id,
            correlation=record.correlation_id,
            graph_node=record.graph_node_id,
            bytes=record.bytes if is_copy else 0,
        )


class PmSampler:
    """Samples one GPU's performance counters at a fixed interval, until it is closed."""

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
                raise CuptiUnavailable(_reason(self._api, error)) from None
            undo.pop_all()

    def close(self) -> tuple[Samples, int]:
        """Stop sampling. Returns the samples, with times on CUPTI's clock, and how many others were lost."""
        try:
            self._collector.stop()
            data = self._collector.decode(max_samples=MAX_SAMPLES)
            ranges = [
                SamplerRange(n, x.start_timestamp, x.end_timestamp, tuple(x.metric_values)) for n, x in enumerate(data)
            ]
        except (self._api.cuptiError, RuntimeError, MemoryError) as error:
            raise CuptiUnavailable(_reason(self._api, error)) from None
        finally:
            self._collector.disable()
        return Samples(METRICS, ranges, self._device), data.num_populated_samples - len(ranges)
