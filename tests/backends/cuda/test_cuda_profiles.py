"""CUPTI is played by a stand-in with the real package's signatures, constants and record classes."""

import ast
import ctypes
import importlib.util
import itertools
import pathlib
import sys
from unittest import mock

import pytest
import torch
from support.gpus import DEVICE, QueuedDriver, SimulatedPool, needs_gpu, network, runs_kernels, simulated

import tensorglass as tg
from tensorglass.backends.cuda.profiling import cupti as layer
from tensorglass.backends.cuda.runtime import torch_driver as driver
from tensorglass.events.events import Kind
from tensorglass.system import clock

pytestmark = [
    pytest.mark.filterwarnings("ignore:The CUDA target is experimental"),
    # Version 13.0 complains when it frees a record that lies in none of its buffers, as the stand-in's do.
    pytest.mark.filterwarnings("ignore:Exception ignored in.*cupti:pytest.PytestUnraisableExceptionWarning"),
]
AHEAD = 1_700_000_000 * 10**9  # CUPTI's clock starts at the epoch, and the host's when it booted.


def record(kind, /, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)  # The real classes have no room for any other name.
    return made


class FakeCupti:
    def __init__(self, monkeypatch):
        self.api = api = pytest.importorskip("cupti.cupti")
        self.kernel_record = getattr(api, "ActivityKernel11", None) or api.ActivityKernel10
        self.enabled, self.kinds, self.records, self.ids = set(), set(), [], itertools.count(1)
        self.callback = self.on_buffer = None
        stub = ast.parse(pathlib.Path(api.__file__).with_name("cupti.pyi").read_text())
        functions = [x for x in stub.body if isinstance(x, ast.FunctionDef) and hasattr(self, x.name)]
        assert functions
        for function in functions:
            own = getattr(self, function.name)
            assert own.__code__.co_varnames[1 : own.__code__.co_argcount] == tuple(x.arg for x in function.args.args)
            monkeypatch.setattr(api, function.name, own)
        self.collector = None
        if importlib.util.find_spec("cupti.pm_sampling"):  # Version 13.0 has no counters.
            self.sampling = importlib.import_module("cupti.pm_sampling")
            self.collector = mock.create_autospec(self.sampling.Collector)
            monkeypatch.setattr(self.sampling, "Collector", self.collector)
            self.collector.return_value.decode.side_effect = self._samples

    def subscribe(self, callback, userdata):
        self.callback = callback
        return 5

    def unsubscribe(self, subscriber):
        self.callback = None

    def enable_callback(self, enable, subscriber, domain, cbid):
        self.enabled.add((domain, cbid))

    def activity_register_callbacks(self, func_buffer_requested, func_buffer_completed):
        assert len(func_buffer_requested()) == 2
        self.on_buffer = func_buffer_completed

    def activity_enable(self, kind):
        self.kinds.add(kind)

    def activity_disable(self, kind):
        self.kinds.remove(kind)

    def activity_flush_all(self, flag):
        self.on_buffer(self.records)

    def activity_get_num_dropped_records(self, context, stream_id, dropped):
        ctypes.c_size_t.from_address(dropped).value = 3

    def get_timestamp(self):
        return clock.now() + AHEAD

    def get_graph_node_id(self, node):
        return node + 1000

    def _samples(self, max_samples):
        data, now = mock.create_autospec(self.sampling.CounterData, instance=True), self.get_timestamp()
        assert "num_populated_samples" in self.sampling.CounterData.__init__.__code__.co_varnames
        data.num_populated_samples = 2
        data.__iter__.return_value = [self.sampling.Sample(now - 10**6, now, [1.0, float("nan"), 3.0])]
        return data

    def tell(self, domain, cbid, data):
        if self.callback and (domain, cbid) in self.enabled:
            self.callback(None, domain, cbid, data)

    def call(self, name):
        api, correlation = self.api, next(self.ids)
        for site in api.ApiCallbackSite.API_ENTER, api.ApiCallbackSite.API_EXIT:
            data = record(api.CallbackData, function_name=name, correlation_id=correlation, callback_site=site)
            self.tell(api.CallbackDomain.DRIVER_API, api.driver_api_trace_cbid[name], data)
        return correlation

    def node(self, original=0):
        api, events = self.api, self.api.CallbackIdResource
        data = record(api.GraphData, node=next(self.ids), original_node=original)
        # Either may be what the callback is given.
        given = data if original else record(api.ResourceData, resource_descriptor=data.ptr)
        self.tell(api.CallbackDomain.RESOURCE, events.GRAPHNODE_CLONED if original else events.GRAPHNODE_CREATED, given)
        return data.node

    def ran(self, name, correlation, device, node=0):
        api, now = self.api, self.get_timestamp()
        fields = {"start": now, "end": now + 2000, "device_id": device, "stream_id": 7, "correlation_id": correlation}
        fields["graph_node_id"] = node and self.get_graph_node_id(node)
        if name == "memcpy" and self.callback:
            self.records.append(record(api.ActivityMemcpy6, kind=api.ActivityKind.MEMCPY, bytes=64, **fields))
        elif self.callback:
            self.records.append(
                record(self.kernel_record, kind=api.ActivityKind.CONCURRENT_KERNEL, name=name, **fields)
            )


@pytest.fixture
def cupti(monkeypatch):
    fake = FakeCupti(monkeypatch)

    class Traced(QueuedDriver):
        def load(self, code, dtypes, is_library):
            launch = super().load(code, dtypes, is_library)

            def traced(*arguments):
                correlation = fake.call("cuLaunchKernel")
                if self.recording is None:
                    fake.ran(code.symbol, correlation, self.device)
                else:
                    self.nodes.append((code.symbol, fake.node()))
                launch(*arguments)

            return traced

        def graph_pool(self):
            return self.pools.setdefault(self.stream(), TracedPool(self))

    class TracedPool(SimulatedPool):
        def capture(self, work):
            self.gpu.nodes = []
            replay = super().capture(work)
            nodes = [(name, fake.node(node)) for name, node in self.gpu.nodes]

            def traced():
                correlation = fake.call("cuGraphLaunch")
                for name, node in nodes:
                    fake.ran(name, correlation, self.gpu.device, node)
                replay()

            return traced

    devices = itertools.count()
    monkeypatch.setattr(driver, "make_driver", lambda device, *rest: Traced(next(devices), *rest))
    monkeypatch.setenv("TENSORGLASS_CUDA_CHECK", "0")
    return fake


def engine_and_input():
    x = torch.randn(4, 80, device=DEVICE)
    return tg.compile(network().to(DEVICE), (x,), target="cuda"), x


def check_last_call(profile, scope=()):
    call = [x for x in profile.events if x.kind is Kind.CALL][-1]
    kernels = [x for x in profile.events if x.kind is Kind.KERNEL and x.correlation == call.correlation]
    labelled = [x for x in kernels if "module" in x.details]
    assert list(dict.fromkeys(x.details["module"] for x in labelled)) == ["0", "1", "2", "3"]
    assert all(x.scope == scope and x.device is not None and x.start >= call.start - 10**5 for x in kernels)
    return labelled


@simulated
def test_replayed_kernels_keep_their_modules_on_each_gpu(cupti, tmp_path):
    (first, x), (second, _) = engine_and_input(), engine_and_input()
    first(x), first(x)  # This graph's nodes were made with nobody looking.
    with tg.profile() as profile:
        second(x)
        cupti.ran("memcpy", cupti.call("cuMemcpyAsync"), 1)
        first(x), first(x)
        with tg.annotate("third"):
            first(x)
    assert all(
        event.graph_node and event.end - event.start in range(1900, 2100)
        for event in check_last_call(profile, ("third",))
    )
    assert {event.device for event in profile.events if event.kind is Kind.KERNEL} == {0, 1}
    (copy,) = (event for event in profile.events if event.kind is Kind.COPY)
    (launch,) = (event for event in profile.events if event.name == "cuMemcpyAsync")
    assert (
        copy.correlation == launch.correlation and copy.details["bytes"] == 64 and 0 <= copy.start - launch.end < 10**7
    )
    assert profile.dropped == {"CUPTI's buffers were full": 3} and not cupti.callback and not cupti.kinds
    trace = profile._finished()
    if cupti.collector:
        assert [value for _, value in trace.counters[1, layer.METRICS[2]]] == [3.0] and sum(trace.lost.values()) == 4
        assert cupti.collector.return_value.disable.call_count == 2
    else:
        assert "No counters for GPU 1: the package cupti-python" in profile.table()
    assert len(tg.load_profile(profile.save(tmp_path / "a.xplane.pb")).events) == len(profile.events)


@simulated
def test_the_limits_hold_for_gpu_events(cupti):
    engine, x = engine_and_input()
    with tg.profile(max_activity_api_events=2, max_annotation_strings=1) as profile:
        engine(x)
    assert profile.dropped["past max_activity_api_events=2"] == 4 and "Lost 3 annotations" in profile.table()


@simulated
@pytest.mark.parametrize(
    ("status", "reason"),
    [("ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED", "another profiler"), ("ERROR_INSUFFICIENT_PRIVILEGES", "permission")],
)
def test_when_cupti_refuses_the_profile_says_why(cupti, monkeypatch, status, reason):
    monkeypatch.setattr(
        cupti.api, "activity_enable", mock.Mock(side_effect=cupti.api.cuptiError(cupti.api.Result[status]))
    )
    engine, x = engine_and_input()
    with tg.profile() as profile:
        engine(x), engine(x)
    assert reason in profile.table() and not cupti.callback and not check_last_call(profile)[0].graph_node


@simulated
def test_without_the_counters_the_kernels_are_still_traced(cupti):
    pytest.importorskip("cupti.pm_sampling")
    cupti.collector.return_value.enable.side_effect = PermissionError
    engine, x = engine_and_input()
    with tg.profile() as profile:
        engine(x)
    assert "No counters for GPU 0: this user lacks the permission" in profile.table() and check_last_call(profile)


@runs_kernels
def test_without_the_package_steps_are_timed_with_events(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupti.cupti", None)
    engine, x = engine_and_input()
    engine(x)
    with tg.profile() as profile:
        engine(x), engine(x)
    assert "cupti-python is missing" in profile.table() and all(x.end > x.start for x in check_last_call(profile))


@needs_gpu
def test_a_real_cupti_trace():
    pytest.importorskip("cupti.cupti")
    engine, x = engine_and_input()
    engine(x)
    with tg.profile() as profile:
        for _ in range(3):
            engine(x)
    assert "No CUPTI" not in profile.table() and all(event.graph_node for event in check_last_call(profile))
