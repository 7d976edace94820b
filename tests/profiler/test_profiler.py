import asyncio
import collections
import contextvars
import gzip
import itertools
import json
import math
import os
import threading
import tracemalloc
import weakref

import pytest
import torch
from support.helpers import run_python
from support.paths import ROOT, SHARED_DATA
from torch import nn

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.events import counters
from tensorglass.events.collector import Collector, Limits
from tensorglass.events.events import Event, Kind, SamplerRange, Samples
from tensorglass.profiler.profile import trace_of
from tensorglass.program.abi import Timestamp
from tensorglass.runtime.native.tracing import TracedCall
from tensorglass.system import clock

GPU_TRACES = SHARED_DATA / "gpu-traces"


@pytest.fixture(scope="module")
def network():
    layers = {"up": nn.Linear(256, 512), "act": nn.ReLU(), "down": nn.Linear(512, 8), "last": nn.Softplus()}
    model, x = nn.Sequential(collections.OrderedDict(layers)), torch.randn(300, 256)
    # Winograd's inner product would make two steps of the first layer, on some CPUs only.
    return tg.compile(model, (x,), threads=2, deny=["aten.softplus"], winograd=False), x


@pytest.fixture(scope="module")
def profile(network):
    engine, x = network
    with tg.profile() as profile:
        for number in range(5):
            with tg.annotate("serve::all"), tg.annotate(f"batch {number % 2}"), tg.request_ids([number]):
                engine(x)
    return profile


def of_kind(profile, kind):
    return [event for event in profile.events if event.kind is kind]


def test_each_call_is_joined_to_its_kernels_waits_and_fallbacks(profile):
    calls = of_kind(profile, Kind.CALL)
    assert [call.details["request_ids"] for call in calls] == [[n] for n in range(5)]
    for number, call in enumerate(calls):
        own = [x for x in profile.events if x.correlation == call.correlation and x is not call]
        assert all(
            call.start <= x.start <= x.end <= call.end and x.scope == ("serve::all", f"batch {number % 2}") for x in own
        )
        mine = [x for x in own if x.line == call.line]
        assert [x.details["module"] for x in mine if x.kind is not Kind.BARRIER] == ["up", "down", "last", "last"]
        assert sorted(x.kind.value for x in mine) == ["barrier", "barrier", "fallback", "kernel", "kernel", "kernel"]
        assert all(a.end <= b.start or b.start == b.end for a, b in itertools.pairwise(mine))


def test_workers_record_their_own_part():
    engine = tg.compile(nn.Linear(512, 512), (x := torch.randn(2000, 512),), threads=3)
    with tg.profile() as profile:
        [engine(x) for _ in range(10)]
    assert len({x.line for x in of_kind(profile, Kind.KERNEL)}) > 1 and profile.rows()[0].calls == 10


def test_the_table(profile):
    rows = {row.name: row for row in profile.rows("module")}
    assert rows["up"].flops == 5 * 2 * 300 * 256 * 512 and rows["up"].calls == 5 and rows["up"].roofline > 0
    assert rows["down"].bytes >= 5 * 4 * 300 * 512 and 0 <= rows["up"].imbalance < 1
    assert [row.name for row in profile.rows() if row.limit == "fallback"] == ["aten.softplus"]
    assert sum(row.share for row in rows.values()) == pytest.approx(1) and rows["up"].p50 <= rows["up"].p99
    assert {row.name: row.calls for row in profile.rows("operator")} == {"aten.linear": 10, "aten.softplus": 10}
    assert [(row.name, row.calls) for row in profile.rows("scope", depth=1)] == [("serve::all", 20)]
    assert "Where most time can be won:" in profile.table().splitlines()[-4:]


def test_a_gather_is_charged_for_the_rows_that_it_reads():
    engine = tg.compile(nn.Embedding(10_000, 8), (x := torch.arange(3),))
    with tg.profile() as profile:
        engine(x)
    assert profile.rows()[0].bytes == 3 * 8 + 2 * 3 * 8 * 4


def test_compilation_phases_and_cache_hits(empty_cache):
    with tg.profile() as profile:
        for _ in range(2):
            tg.compile(torch.relu, (torch.ones(3),))
    phases = collections.Counter(x.name for x in of_kind(profile, Kind.COMPILE))
    assert (phases["trace with torch.export"], phases["passes"], phases["generate a kernel"]) == (2, 1, 1)
    assert of_kind(profile, Kind.CACHE)[-1].details == {"model": "_VariableFunctionsClass.relu"}


def test_profiles_start_and_stop_while_threads_run(network):
    (engine, x), stop, wrong = network, threading.Event(), []
    want = engine(x)

    def serve():
        with tg.annotate("forever"):
            while not stop.is_set():
                wrong.extend([1] * (not torch.equal(engine(x), want)))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    [thread.start() for thread in threads]
    try:
        for _ in range(40):
            with tg.profile() as profile:
                engine(x)
            trace = profile._finished()
            assert trace.events and all(0 <= x.start <= x.end <= trace.duration for x in trace.events)
            assert not trace.dropped
    finally:
        stop.set()
        [thread.join() for thread in threads]
    assert [(x.start, x.end) for x in of_kind(profile, Kind.SCOPE)] == [(0, trace.duration)] * 3 and not wrong
    with tg.profile() as running, pytest.raises(tg.OptionError, match="already running"):
        tg.profile().start()
    assert running.events == [] and running.table().startswith("Nothing ran")


def test_a_profile_that_ends_inside_a_kernel_clips_it_and_drops_nothing(network, monkeypatch):
    (engine, x), close = network, TracedCall.close

    def end_the_profile_in_the_first_kernel(call):
        starts = call._stamps[:, :, Timestamp.START]
        monkeypatch.setattr(clock, "now", lambda: int(starts[starts > 0].min()) + 1)
        profile.stop()
        close(call)

    monkeypatch.setattr(TracedCall, "close", end_the_profile_in_the_first_kernel)
    with tg.profile() as profile:
        engine(x)
    assert {event.details["clipped"] for event in of_kind(profile, Kind.KERNEL)} == {True} and not profile.dropped


@pytest.mark.long
def test_a_million_events_from_four_threads_stay_within_the_limit():
    collector, event = Collector(Limits(max_activity_api_events=1000), 0, 0), Event(Kind.KERNEL, "k", 1, 2, 0)

    def offer(count):
        for _ in range(count):
            collector.add_event(event)

    offer(2000)
    tracemalloc.start()
    threads = [threading.Thread(target=offer, args=(249_500,)) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    trace = collector.finish(9)
    assert (len(trace.events), trace.dropped, collector.offered) == (
        1000,
        {"past max_activity_api_events=1000": 999_000},
        10**6,
    )
    assert peak < 100_000


def test_drops_show_in_the_table_and_in_each_export(network, tmp_path):
    with tg.profile(max_callback_api_events=0, max_activity_api_events=9) as profile, tg.annotate("kept"):
        [network[0](network[1]) for _ in range(4)]
    assert {(x.scope, x.correlation) for x in profile.events} == {(("kept",), profile.events[0].correlation)}
    assert len(profile.events) + sum(profile.dropped.values()) == profile._running[0].offered
    warning = "Dropped 5 events: past max_callback_api_events=0."
    assert warning in profile.table()
    assert all(warning.encode() in profile.save(tmp_path / name).read_bytes() for name in ("a.json", "a.xplane.pb"))


@pytest.mark.parametrize("limit", [7, 40, 61])
def test_calls_that_report_late_fill_the_limit_from_the_first_on(limit, monkeypatch):
    """Room is held for two events of each step, and each call turns out to have one event."""
    monkeypatch.setattr(counters, "FIRST_INTERVAL", 0)
    monkeypatch.setattr(counters, "MAX_DELAY", 0)
    engine = tg.compile(torch.relu, (x := torch.ones(3),))
    with tg.profile(max_activity_api_events=limit) as profile:
        for _ in range(50):
            engine(x)
    calls = [call.correlation for call in of_kind(profile, Kind.CALL)]
    assert len(calls) == 50 and [kernel.correlation for kernel in of_kind(profile, Kind.KERNEL)] == calls[:limit]
    assert sum(profile.dropped.values()) == max(50 - limit, 0)


def test_a_call_that_is_yet_to_report_keeps_no_arena_alive():
    engine = tg.compile(torch.relu, (x := torch.ones(3),))
    with tg.profile() as profile:
        engine(x)
        frame = weakref.ref(engine._core.specializations.runner.executable.idle_frames.pop())
        assert frame() is None
    assert len(of_kind(profile, Kind.KERNEL)) == 1


def test_counters_that_are_slow_to_read_are_read_seldom(monkeypatch):
    sampler, times = counters.CounterSampler(), itertools.count(0, 50_000)
    monkeypatch.setattr(clock, "now", lambda: next(times))
    assert sampler.sample() >= 40_000_000
    sampler.close()


def test_the_collector_serves_devices_with_their_own_clock():
    collector = Collector(
        Limits(num_gpus=1, max_annotation_strings=2, max_activity_api_events=-1), 0, 1000, gpu_start=5000
    )
    collector.annotate(7, ("launched", "aten::add"))
    collector.annotate(3, ("captured",), is_graph_node=True)
    collector.annotate(8, ("too many",))
    kernel = Event(Kind.KERNEL, "k", 5010, 5020, 1, 0, correlation=7)
    others = [kernel._replace(graph_node=3, start=4000), kernel._replace(end=9000, start=5050, correlation=8)]
    collector.add_activity_buffer(3, lambda: [kernel, *others])
    for lost in kernel._replace(device=1), kernel._replace(start=1, end=2), kernel._replace(end=0):
        collector.add_event(lost)
    collector.add_samples(Samples(("a", "b"), [SamplerRange(0, 5001, 5002, (1.0, math.nan))], device=0))
    trace = collector.finish(1100)
    assert [(x.start, x.end, x.scope) for x in trace.events] == [
        (0, 20, ("captured",)),
        (10, 20, ("launched", "aten::add")),
        (50, 100, ()),
    ]
    assert list(trace.dropped.values()) == [1, 1, 1] and list(trace.lost.values()) == [1, 1]
    assert trace.counters == {(0, "a"): [(1, 1.0)]} and trace.scope_tree()["launched", "aten::add"] == (3, 2)


def test_counters(profile, network):
    trace = trace_of(profile)
    names = {name for _, name in trace.counters}
    assert {"page faults per second", "context switches per second", "live arena bytes"} <= names
    assert ("cycles per second" in names) != any(note.startswith("No hardware counters") for note in trace.notes)
    live = [value for _, value in trace.counters[None, "live arena bytes"]]
    assert (max(live), live[-1]) == (network[0].report.lower_bound_bytes, 0)


def test_perf_events_are_read_where_linux_allows_any():
    sampler, collector = counters.CounterSampler({"task clock": (1, 1)}), Collector(Limits(), 0, 0)
    sum(range(10**6))
    sampler.finish(collector)
    if (trace := collector.finish(2**62)).notes:
        pytest.skip(trace.notes[0])
    assert trace.counters[None, "task clock per second"][0][1] > 0


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.xplane.pb"])
def test_a_saved_profile_opens_whole(profile, tmp_path, name):
    loaded = tg.load_profile(profile.save(tmp_path / name))
    assert sorted(map(repr, loaded.events)) == sorted(map(repr, profile.events))
    assert loaded.table("module") == profile.table("module") and trace_of(loaded).counters == trace_of(profile).counters


def test_chromes_format_has_arrows_and_counters(profile, tmp_path):
    events = json.loads(profile.save(tmp_path / "a.json").read_text())["traceEvents"]
    phases, slices = (
        collections.Counter(x["ph"] for x in events),
        {(x["tid"], x["ts"]) for x in events if x["ph"] == "X"},
    )
    assert phases["X"] == len(profile.events) and phases["s"] == phases["f"] >= 5 and phases["C"]
    assert all((x["tid"], x["ts"]) in slices for x in events if x["ph"] in "sf")


def read_with_xprof(profile, folder):
    """In a process of its own, since XProf brings its own copies of large libraries."""
    path = profile.save(folder)
    assert path.relative_to(folder).parts[:2] == ("plugins", "profile")
    found = json.loads(
        run_python(f"""
        import json
        from xprof.convert.raw_to_tool_data import xspace_to_tool_data
        from xprof.profile_data import ProfileData
        planes = ProfileData.from_file({str(path)!r}).planes
        counts = {{p.name: sum(len(list(line.events)) for line in p.lines) for p in planes}}
        names = "trace_viewer", "framework_op_stats", "kernel_stats"
        tools = {{name: xspace_to_tool_data([{str(path)!r}], name, {{}})[0] for name in names}}
        print(json.dumps([counts, {{name: x.decode() if isinstance(x, bytes) else x for name, x in tools.items()}}]))
        """).splitlines()[-1]
    )
    trace = trace_of(profile)
    assert sum(found[0].values()) == len(trace.events) + sum(map(len, trace.counters.values()))
    return found


def test_xprof_reads_every_event(profile, tmp_path):
    counts, tools = read_with_xprof(profile, tmp_path)
    assert list(counts) == ["/host:CPU"] and "batch_1/up/linear" in tools["framework_op_stats"]
    assert sum(x.get("ph") == "X" for x in json.loads(tools["trace_viewer"])["traceEvents"]) >= 25


@pytest.mark.skipif(not GPU_TRACES.exists(), reason="The GPU traces are not beside the checkout.")
@pytest.mark.parametrize(
    ("name", "counts", "streams", "pairs", "microseconds"),
    [
        ("alexnet", (79, 19, 361), 2, 98, 10_692),
        ("cuda_event_sync_multi_stream", (3, 3, 39), 3, 6, 369),
        ("cupti_profiler", (0, 0, 1862), 0, 0, 0),
    ],
)
def test_real_gpu_traces(name, counts, streams, pairs, microseconds, tmp_path):
    profile = tg.load_profile(GPU_TRACES / f"{name}.json.gz")
    kernels, copies, launches = (of_kind(profile, kind) for kind in (Kind.KERNEL, Kind.COPY, Kind.LAUNCH))
    assert (len(kernels), len(copies), len(launches)) == counts and not profile.dropped
    assert len({(x.device, x.line) for x in kernels + copies}) == streams
    assert sum(x.correlation in {y.correlation for y in launches} for x in kernels + copies) == pairs
    assert sum(row.seconds for row in profile.rows() if row.name in {x.name for x in kernels}) == pytest.approx(
        microseconds / 1e6
    )
    if name == "alexnet":
        assert "aten::conv2d" in profile.table("operator")
        planes, tools = read_with_xprof(profile, tmp_path)
        assert (
            "/device:GPU:0" in planes and "Conv2D" in tools["framework_op_stats"] and "cudnn" in tools["kernel_stats"]
        )


def test_kernels_show_under_pytorchs_profiler_whose_trace_we_read(network, tmp_path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
        network[0](network[1])
    theirs.export_chrome_trace(str(tmp_path / "a.json"))
    rows = {row.name.rpartition(" ")[2]: row for row in tg.load_profile(tmp_path / "a.json").rows()}
    assert rows["up:aten.linear"].name.startswith("tensorglass::matmul_") and rows["aten::softplus"].calls == 1


TRACE = {
    "traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1695835573023613.125, "dur": 2}]
}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (json.dumps(TRACE).encode()[:-20], "it is truncated"),
        (gzip.compress(json.dumps(TRACE).encode())[:-9], "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b'{"a": 1}', "no list of 'traceEvents'"),
        (b'{"traceEvents": [,' + b" " * 20 + b"]}", "damaged at line 1"),
        (json.dumps(TRACE).replace('"dur"', '"x"').encode(), "event 0 is damaged: it has no 'dur'"),
        (json.dumps(TRACE).replace(": 2}", ": NaN}").encode(), "event 0 is damaged"),
        (b'{"tensorglass": {"version": 99}, "traceEvents": []}', "newer"),
        (b"[" * 10**5, "recursion"),
    ],
    ids=range(10),
)
def test_a_damaged_trace_names_its_fault(data, message, tmp_path):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(tg.FileError, match=message):
        tg.load_profile(tmp_path / "a.json")


def test_the_command_profiles_saves_and_compares(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, layers in {"a": [nn.Linear(8, 8)], "b": [nn.Linear(8, 8), nn.Linear(8, 8)]}.items():
        tg.compile(nn.Sequential(nn.Linear(8, 8), *layers), (torch.ones(2, 8),)).save(f"{name}.tg")
        assert main(["profile", f"{name}.tg", "--calls", "3", "-o", f"{name}.json"]) == 0
        assert "of 3 calls" in capsys.readouterr().out
    assert main(["profile", "--diff", "a.json", "b.json", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {row["name"]: (bool(row["before"]), bool(row["after"])) for row in rows} == {
        "0": (1, 1),
        "1": (1, 1),
        "2": (0, 1),
    }


def test_the_perf_map_names_the_code():
    code = """
        import os, tensorglass as tg
        engine = tg.load("tests/fixtures/format-1.tg")
        with open(path := f"/tmp/perf-{os.getpid()}.map") as file:
            spans = {name: (int(at, 16), int(size, 16)) for at, size, name in map(str.split, file)}
        os.unlink(path)
        library = engine._core.specializations.runner.executable._library
        print(all(spans[x.name][0] == library[x.name] and spans[x.name][1] for x in engine.report.kernels))
    """
    assert run_python(code, env=os.environ | {"TENSORGLASS_PERF_MAP": "1"}, cwd=ROOT) == "True\n"


def test_a_scope_breaks_no_graph_and_a_broken_graph_counts_as_one_call(dynamo):
    def model(x):
        with tg.annotate("inside"):
            return x.exp() + 1

    def broken(x):
        y = x.exp()
        torch._dynamo.graph_break()
        return y + 1

    for fast, kernels in (dynamo(model, fullgraph=True), 1), (dynamo(broken), 2):
        fast(x := torch.ones(3))
        with tg.profile() as profile:
            fast(x), fast(x), fast(x)
        assert f"in {3 * kernels} steps of 3 calls" in profile.table()


def test_scopes_as_decorators_and_across_contexts():
    @tg.annotate("outer")
    async def serve():
        await asyncio.sleep(0)
        next(stream)

    def produce():
        with tg.annotate("stream"):
            yield

    stream = produce()
    with tg.profile() as profile:
        asyncio.run(serve())
        contextvars.Context().run(next, stream, None)
    assert {(x.name, x.scope) for x in profile.events} == {("outer", ()), ("stream", ("outer",))}
    with pytest.raises(tg.OptionError, match="should be a string"):
        tg.annotate(produce)
