"""The runtime against a simulated GPU, the driver against PyTorch's definitions, and both on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.gpus import mock_torch_cuda, needs_gpu, network, simulated
from support.helpers import assert_same, kernel_kinds
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import tensorglass as tg
from tensorglass.backends.cuda.runtime import torch_driver as driver
from tensorglass.backends.cuda.runtime.libraries import convolve_with_cudnn
from tensorglass.frontends.pytorch.workarounds import attention_as_on_the_cpu

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA target is experimental")


@simulated
def test_calls_are_queued_become_one_graph_and_keep_their_outputs(queued):
    model, inputs = network(), [torch.randn(4, 80) for _ in range(5)]
    engine, gpu = queued(model, inputs[0])
    outputs = [engine(x) for x in inputs[:2]]
    launches = gpu.launches
    outputs += [engine(x) for x in inputs[2:]]
    assert (gpu.captures, gpu.launches) == (1, launches) and list(gpu.queues) == [0] and len(gpu.queues[0]) > 20
    gpu.synchronize()
    assert_same(outputs, [model(x) for x in inputs])


@simulated
def test_streams_that_run_at_once_share_no_arena(queued):
    model, inputs = network(), [torch.randn(4, 80) for _ in range(9)]
    engine, gpu = queued(model, inputs[0])

    def call(n):
        with gpu.on(n % 3):
            return engine(inputs[n])

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(call, range(9)))
    gpu.synchronize()
    assert_same(outputs, [model(x) for x in inputs])
    assert gpu.shared == {0, 1, 2} and gpu.captures == 3


@simulated
def test_a_write_to_an_input_happens_once_even_while_capturing(queued):
    engine, gpu = queued(lambda x: x.add_(1) * 2, x := torch.zeros(4))
    outputs = [engine(x) for _ in range(3)]
    gpu.synchronize()
    assert [y[0] for y in outputs] == [2, 4, 6] and x[0] == 3 and gpu.captures == 1


@simulated
def test_after_an_exception_the_stream_is_in_order_and_the_engine_is_free(queued, monkeypatch):
    model, x = network(), torch.randn(4, 80)
    engine, gpu = queued(model, x)
    engine(x)
    for owner, step in (gpu.graph_pool(), "capture"), (gpu, "copy"):
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(owner, step, mock.Mock(side_effect=MemoryError))
            engine(x * 2)
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(engine, x).result(60)
    gpu.synchronize()
    assert_same(got, model(x))


@simulated
def test_a_recording_waits_for_its_own_stream_alone(queued):
    model, x = network(), torch.randn(4, 80)
    engine, gpu = queued(model, x)
    engine(x)
    with gpu.on(1), engine.record("2") as recording:
        engine(x * 2)
    assert_same(torch.from_numpy(recording[0]["2"]), model[:3](x * 2))
    assert gpu.queues[0]


def test_the_driver_calls_pytorch_as_it_is_defined(monkeypatch):
    """Each mock has the real signature, and refuses any other name or argument."""
    caller, event = (mock.create_autospec(kind, instance=True) for kind in (torch.cuda.Stream, torch.cuda.Event))
    assert hasattr(torch.Tensor, "record_stream") and "cuda_stream" in torch.cuda.Stream.__repr__.__code__.co_names
    caller.cuda_stream, event.elapsed_time.return_value = 7, 0.5
    results = {"current_stream": caller, "Event": event, "get_allocator_backend": "native"}
    results |= {name: mock.MagicMock() for name in ("device", "synchronize", "is_current_stream_capturing")}
    mock_torch_cuda(monkeypatch, results)
    gpu, other = (driver.CudaDriver(torch.device("cuda", 1), False, None) for _ in range(2))
    with gpu.using():
        assert gpu.stream() == 7 and gpu.is_capturing()
        gpu.wait_for(mark := gpu.mark())
        gpu.synchronize()
        assert gpu.nanoseconds_between(mark, mark) == 500_000
        pool = gpu.graph_pool()
        assert other.graph_pool() is pool
        caller.cuda_stream = 8
        assert gpu.graph_pool() not in (pool, None)
        torch.cuda.get_allocator_backend.return_value = "cudaMallocAsync"
        assert gpu.graph_pool() is None


@pytest.mark.parametrize(("deterministic", "precision"), [(True, "ieee"), (False, "tf32")])
def test_determinism_and_the_tf32_setting_reach_cudnn(deterministic, precision):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            seen.update(zip((x.name for x in op._schema.arguments), args, strict=False))
            return kwargs["out"]

    seen, tensors = {}, (torch.empty(1, 4, 2, 2), torch.empty(1, 6, 4, 4), torch.empty(4, 3, 3, 3))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"), Spy():
        convolve_with_cudnn(*tensors, ([0, 1], [1, 2], [1, 3]), deterministic)
    names = ("padding", "stride", "dilation", "groups", "deterministic", "allow_tf32")
    assert [seen[name] for name in names] == [[0, 1], [1, 2], [1, 3], 2, deterministic, precision == "tf32"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests then use real tensors")
def test_the_target_follows_the_tensors_device():
    with FakeTensorMode():
        x = torch.empty(4, 80, device="cuda:1")
        program = torch.export.export(nn.Softmax(-1), (x,))
    engine = tg.compile(program, strict=True)
    assert engine.report.target == "cuda" and engine._core.specializations.backend.gpu == 1
    with pytest.raises(tg.OptionError, match="on a GPU"):
        tg.compile(program, target="cpu")


class MaskedAttention(nn.Module):
    """Its `view` holds only for the strides of a fused kernel's result."""

    def forward(self, x, keep):
        heads = x.view(*x.shape[:2], 2, 16).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, keep).transpose(1, 2).view(x.shape)


LENGTH = torch.export.Dim("length")
ANY_LENGTH = ({1: LENGTH}, {3: LENGTH})


def masked_inputs(length):
    return torch.randn(2, length, 32, device="cuda"), torch.ones(2, 1, 1, length, dtype=torch.bool, device="cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test then uses real tensors")
def test_tracing_attention_picks_no_gpu_kernel():
    with FakeTensorMode():
        args = masked_inputs(9)
        with attention_as_on_the_cpu(args):
            program = torch.export.export(MaskedAttention(), args, dynamic_shapes=ANY_LENGTH)
    assert "attention" in kernel_kinds(tg.compile(program, strict=True)) and "_to_copy" not in str(program.graph)
    assert not torch.ops.aten.scaled_dot_product_attention.default.py_kernels


@needs_gpu
def test_real_masked_attention_takes_any_length():
    model = MaskedAttention()
    engine = tg.compile(model, masked_inputs(9), dynamic_shapes=ANY_LENGTH, strict=True)
    for args in map(masked_inputs, (8, 13)):
        assert_same(engine(*args), model(*args), 1e-4)


@needs_gpu
def test_real_streams_and_graphs():
    model, streams, results = network().cuda(), [torch.cuda.Stream() for _ in range(3)], []
    engine = tg.compile(model, (torch.randn(64, 80, device="cuda"),))
    torch.cuda.synchronize()
    for stream in streams * 4:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # Whatever is not ordered after this reads its input too early.
            results.append((x := torch.randn(64, 80, device="cuda"), engine(x)))
    torch.cuda.synchronize()
    assert_same([y for _, y in results], [model(x) for x, _ in results], 1e-4)
    assert [tg.view(y).memory_type for y in (x, x.cpu().pin_memory(), x.cpu())] == ["gpu", "pinned", "cpu"]
    with pytest.raises(tg.InputError, match="should be on cuda"):
        engine(x.cpu())


@needs_gpu
def test_a_call_inside_the_callers_own_graph():
    model, x = network().cuda(), torch.randn(4, 80, device="cuda")
    engine, graph, side = tg.compile(model, (x,)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        engine(x)
    with torch.cuda.graph(graph, stream=side):
        y = engine(x)
    x.normal_()
    graph.replay()
    assert_same(y, model(x), 1e-4)
