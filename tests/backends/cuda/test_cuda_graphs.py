"""Which calls become CUDA graphs, what those hold, and that a capture leaves the rest of the process alone."""

import random
import threading
from unittest import mock

import pytest
import torch
from support.gpus import CUBLAS_WORKSPACE, mock_torch_cuda, needs_gpu, network, simulated
from support.helpers import assert_same
from torch import nn

import tensorglass as tg
from tensorglass.backends.cuda.driver import CaptureFailed
from tensorglass.backends.cuda.runtime import capture, workspace
from tensorglass.backends.cuda.runtime.workspace import MAX_GRAPHS

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA target is experimental")
ROWS = {"dynamic_shapes": ({0: torch.export.Dim("rows")},)}


def call_with_rows(engine, gpu, model, counts):
    inputs = [torch.randn(rows, 80) for rows in counts]
    outputs = [engine(x) for x in inputs]
    gpu.synchronize()
    assert_same(outputs, [model(x) for x in inputs])


@simulated
@pytest.mark.parametrize("start", [[], sorted(2 * [*range(8, 65)])], ids=["random", "each longer one twice"])
def test_thousands_of_calls_at_many_lengths_capture_no_more_than_the_table_holds(queued, start):
    model = network()
    engine, gpu = queued(model, torch.randn(8, 80), **ROWS)
    for rows in start + random.Random(0).choices(range(8, 65), k=3000):
        engine(torch.empty(rows, 80))
        gpu.queues[0].clear()  # The interpreter would take minutes over them.
    assert gpu.captures == MAX_GRAPHS
    call_with_rows(engine, gpu, model, range(8, 65, 4))


@simulated
def test_a_graph_that_has_long_been_idle_gives_way(queued, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_GRAPHS", 2)
    monkeypatch.setattr(workspace, "IDLE_CALLS", 7)
    model = network()
    engine, gpu = queued(model, torch.randn(4, 80), **ROWS)
    call_with_rows(engine, gpu, model, [2, 2, 3, 3, 4, 4, 3, 4])
    assert gpu.captures == 2
    call_with_rows(engine, gpu, model, [4, 3])
    launches = gpu.launches
    call_with_rows(engine, gpu, model, [3, 4])
    assert (gpu.captures, gpu.launches) == (3, launches)


@simulated
def test_a_graph_is_not_replayed_under_other_settings(queued):
    model = network()
    engine, gpu = queued(model, torch.randn(4, 80))
    call_with_rows(engine, gpu, model, [4, 4])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        call_with_rows(engine, gpu, model, [4, 4])
    assert gpu.captures == 2


@simulated
def test_graphs_can_be_turned_off(queued):
    model = network()
    engine, gpu = queued(model, torch.randn(4, 80), cuda_graphs=False)
    call_with_rows(engine, gpu, model, [4, 4, 4])
    assert gpu.captures == engine.report.graph_bytes == 0


@simulated
def test_the_report_counts_the_copies_the_pool_and_earlier_arenas(queued):
    model = network()
    engine, gpu = queued(model, torch.randn(4, 80), **ROWS)
    call_with_rows(engine, gpu, model, [4, 4])
    held = 4 * (80 + 8) * 4 + CUBLAS_WORKSPACE
    assert engine.report.graph_bytes == held and "graphs   32.0 MiB" in repr(engine.report)
    call_with_rows(engine, gpu, model, [40, 4])
    assert engine.report.graph_bytes == held + engine.report.arena_bytes and gpu.captures == 1
    engine.release()
    assert engine.report.graph_bytes == 0


@simulated
@pytest.mark.parametrize(("limit", "captures"), [(16 << 20, 0), (40 << 20, 1), (80 << 20, 2)])
def test_the_memory_limit_covers_the_pool(queued, limit, captures):
    model = network()
    engine, gpu = queued(model, torch.randn(4, 80), memory_limit=limit, **ROWS)
    call_with_rows(engine, gpu, model, [5, 5, 4, 4])
    assert gpu.captures == captures


@simulated
def test_graphs_give_way_to_an_arena_that_needs_the_whole_limit(queued):
    def model(x):
        return x.cumsum(0).cumsum(1).sum()

    limit = tg.compile(model, (torch.randn(40, 80),), target="cuda").report.arena_bytes
    engine, gpu = queued(model, torch.randn(4, 80), memory_limit=limit, **ROWS)
    engine(x := torch.ones(2, 80)), engine(x)
    assert engine.report.graph_bytes
    got = engine(x := torch.ones(40, 80))
    gpu.synchronize()
    assert not engine.report.graph_bytes and got == model(x)


@simulated
def test_cudnn_is_not_captured_under_a_limit(queued):
    x = torch.randn(1, 3, 8, 8)
    engine, gpu = queued(nn.Conv2d(3, 4, 3), x, memory_limit=1 << 30)
    engine(x), engine(x)
    assert gpu.captures == 0


@simulated
def test_a_call_whose_capture_fails_is_launched_step_by_step(queued, monkeypatch):
    monkeypatch.setattr(workspace, "CALLS_AFTER_A_FAILED_CAPTURE", 3)
    engine, gpu = queued(lambda x: x.add_(1) * 2, x := torch.zeros(4))
    with monkeypatch.context() as patch, pytest.warns(tg.TensorglassWarning, match="one by one.*invalidated"):
        patch.setattr(gpu.graph_pool(), "capture", failing := mock.Mock(side_effect=CaptureFailed("invalidated")))
        outputs = [engine(x) for _ in range(4)]
    outputs.append(engine(x))
    gpu.synchronize()
    assert [y[0] for y in outputs] == [2, 4, 6, 8, 10] and failing.call_count == gpu.captures == 1


class CheckedRuntime:
    """The CUDA runtime's bindings on a machine without a driver. They check the arguments, and we make the results."""

    def __init__(self):
        self.real = pytest.importorskip("cuda.bindings.runtime")
        self.calls, self.failing = [], ()

    def __getattr__(self, name):
        real = self.real
        kinds = {
            "cudaStreamCreateWithFlags": real.cudaStream_t,
            "cudaStreamEndCapture": real.cudaGraph_t,
            "cudaGraphInstantiate": real.cudaGraphExec_t,
        }
        if isinstance(getattr(real, name), type | int):
            return getattr(real, name)

        def call(*arguments):
            self.calls.append((name, *map(int, arguments)))
            _, *results = getattr(real, name)(*arguments)
            status = real.cudaError_t(901 if name in self.failing else 0)
            return status, *(kinds[name](100 + len(self.calls)) for _ in results)

        return call


@pytest.fixture
def runtime(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("a real driver would follow the made-up handles")
    memory = mock.create_autospec(torch.cuda.MemPool, instance=True)
    memory.snapshot.return_value = [{"total_size": 3}, {"total_size": 4}]
    contexts = {name: mock.MagicMock() for name in ("stream", "use_mem_pool", "ExternalStream")}
    for context in contexts.values():
        context.__exit__.return_value = False
    mock_torch_cuda(monkeypatch, contexts | {"MemPool": memory})
    monkeypatch.setattr(capture, "_runtime", mock.Mock(return_value=CheckedRuntime()))
    return capture._runtime()


def test_a_capture_has_a_stream_of_its_own_and_one_pool(runtime):
    pool = capture.CudaGraphPool(1, stream=7)
    replay = pool.capture(lambda: runtime.calls.append("work"))
    replay()
    del replay
    non_blocking, relaxed = 1, 2
    assert runtime.calls == [
        ("cudaStreamCreateWithFlags", non_blocking),
        ("cudaStreamBeginCapture", 101, relaxed),
        "work",
        ("cudaStreamEndCapture", 101),
        ("cudaGraphInstantiate", 104, 0),
        ("cudaGraphDestroy", 104),
        ("cudaGraphLaunch", 105, 7),
        ("cudaGraphExecDestroy", 105),
    ]
    pool.capture(lambda: None)
    assert runtime.calls[8] == runtime.calls[1] and torch.cuda.MemPool.call_count == 1 and pool.size == 7


def test_a_capture_that_is_cut_short_is_ended(runtime):
    pool = capture.CudaGraphPool(1, stream=7)
    with pytest.raises(KeyboardInterrupt):
        pool.capture(mock.Mock(side_effect=KeyboardInterrupt))
    assert [call[0] for call in runtime.calls[-2:]] == ["cudaStreamEndCapture", "cudaGraphDestroy"]
    runtime.failing = ("cudaStreamEndCapture",)
    with pytest.raises(CaptureFailed, match="cudaErrorStreamCaptureInvalidated"):
        pool.capture(lambda: None)
    with pytest.raises(CaptureFailed, match="no launch"):
        pool.capture(mock.Mock(side_effect=RuntimeError("no launch")))
    assert runtime.calls[-1][0] == "cudaStreamEndCapture"


@needs_gpu
def test_a_real_capture_leaves_other_threads_and_the_users_graph_alone():
    model, x = network().cuda(), torch.randn(4, 80, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        model(x)
    with torch.cuda.graph(graph, stream=side):
        y = model(x)
    engine, stop = tg.compile(model, (x,), **ROWS), threading.Event()

    def draw_on_every_stream():
        while not stop.is_set():
            with torch.cuda.stream(torch.cuda.Stream()):
                assert torch.rand(64, device="cuda").max().item() < 1

    (thread := threading.Thread(target=draw_on_every_stream)).start()
    try:
        inputs = [torch.randn(rows, 80, device="cuda") for rows in 3 * [*range(2, 2 + MAX_GRAPHS)]]
        outputs = [engine(rows) for rows in inputs]
    finally:
        stop.set()
        thread.join()
    (space,) = engine._core.specializations.runner._workspaces.values()
    assert len(space.graphs) == MAX_GRAPHS
    assert_same(outputs, [model(rows) for rows in inputs], 1e-4)
    torch.cuda.empty_cache()
    x.normal_()
    graph.replay()
    assert_same(y, model(x), 1e-4)


@needs_gpu
def test_real_graphs_outlive_a_clearing_of_the_cublas_workspaces():
    model, x = network().cuda(), torch.randn(4, 80, device="cuda")
    engine = tg.compile(model, (x,))
    engine(x), engine(x)
    torch._C._cuda_clearCublasWorkspaces()  # As `reduce-overhead` does.
    torch.cuda.empty_cache()
    assert_same(engine(x), model(x), 1e-4)
