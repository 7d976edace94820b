import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import catalogue
from support.gpus import DEVICE, SMALL, runs_kernels, small_model
from support.helpers import LONG, assert_same, kernel_kinds, relative_error
from support.onnx_models import Fixed, assert_results, floats, one_node, onnx_runtime
from torch import nn

import tensorglass as tg
from tensorglass.backends.cuda.kernels import arithmetic
from tensorglass.backends.cuda.runtime import startup as cuda

pytestmark = [runs_kernels, pytest.mark.filterwarnings("ignore:The CUDA target is experimental")]
SLOW_TO_INTERPRET = ("nn.functional.conv_transpose3d", "grid_sampler_3d", "msort", "sort", "argsort", "mode")
SHARES = {torch.float32: 120, torch.int64: 30, torch.bool: 20, torch.float16: 20, torch.bfloat16: 20, torch.uint8: 10}


@pytest.fixture(autouse=True)
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_gpu(model, *args, **options):
    return tg.compile(model, args, target="cuda", strict=True, **options)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.mark.parametrize("part", range(2))
@pytest.mark.parametrize("dtype", SHARES, ids=str)
def test_the_catalogue(dtype, part, monkeypatch):
    monkeypatch.setenv("TENSORGLASS_CUDA_CHECK", "0")  # It has results that are unset memory, and its own oracle.
    names = [name for name in catalogue.names_for(dtype) if LONG or name not in SLOW_TO_INTERPRET]
    names = random.Random(str(dtype)).sample(names, len(names) if LONG else SHARES[dtype])[part::2]
    verdicts = {name: catalogue.judge_operator(name, dtype, 1, target="cuda", device=DEVICE) for name in names}
    assert not {name: detail for name, (verdict, detail) in verdicts.items() if verdict == "WRONG"}
    assert sum(verdict == "native" for verdict, _ in verdicts.values()) > len(names) / 2


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)], ids=str
)
@pytest.mark.parametrize("kind", SMALL)
def test_models_match_eager(kind, dtype, error):
    model, args = small_model(kind, dtype)
    engine, want = on_gpu(model, *args), model(*args)[0]
    for _ in range(1 if DEVICE == "cpu" else 3):  # Launched, captured and replayed.
        assert (got := engine(*args)[0]).dtype is dtype and relative_error(got.float(), want.float()) < error
    assert any(("cudnn" if kind == "resnet" else "cublas") in step for step in engine.report.library_steps)
    steps, buffers = (program := engine._core.specializations.runner.program).steps, program.buffers
    assert {buffers[n].type.dtype.label for x in steps if x.is_library for n in x.buffers} == {str(dtype)[6:]}


@pytest.mark.parametrize("causal", [False, True])
def test_attention_of_any_size(causal):
    def attend(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, None if causal else keep, is_causal=causal, enable_gqa=True)

    def inputs(queries, keys):
        keep = torch.rand(queries, keys) > 0.3
        keep[0] = False
        return randn(1, 2, queries, 72), randn(1, 1, keys, 72), randn(1, 1, keys, 80), keep.to(DEVICE)

    q, k = torch.export.Dim("q"), torch.export.Dim("k")
    engine = on_gpu(attend, *inputs(5, 7), dynamic_shapes=({2: q}, {2: k}, {2: k}, {0: q, 1: k}))
    for sizes in (1, 1), (70, 45):
        assert_same(engine(*(args := inputs(*sizes))).cpu(), attend(*(x.cpu() for x in args)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.softmax(1), F.layer_norm(x, [2500]), x.amax(0), x.logsumexp((0, 1))),
        lambda x: (
            x.cumsum(1),
            x[:, :300].cummax(1)[0],
            x[:, :260].logcumsumexp(1),
            x[:, :200].sort(stable=True),
            x[:, :150].topk(3),
        ),
        lambda x: x.index_add(0, torch.tensor([1, 1, 0], device=x.device), x * 2),
        lambda x: F.conv1d(F.pad(x[None, :, :40], (0, 3)), x[:, :12].reshape(3, 3, 4), stride=2, padding=1),
        lambda x: (x[:, :40].flip(1) @ x[:, :40].T + 1).relu() + x[:, :90].flip(0) @ x[:, 5:95].T,
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_rows_longer_than_a_block(function, deterministic):
    x = randn(3, 2500)
    assert_same(on_gpu(function, x, deterministic=deterministic)(x), function(x), 1e-4)


def test_selection_searches_and_bags():
    def model(x, indices, offsets):
        bags = [F.embedding_bag(indices, x, offsets, mode=mode, padding_idx=1) for mode in ("mean", "max")]
        weighted = F.embedding_bag(indices, x, offsets, mode="sum", per_sample_weights=x[0, :5])
        short = x[:, :70]
        return *bags, weighted, *short.median(1), *short.kthvalue(9), torch.searchsorted(short.sort().values, x)

    x = randn(3, 300)
    indices, offsets = (torch.tensor(y, device=x.device) for y in ([2, 0, 1, 1, 2], [0, 0, 3, 4]))
    engine = on_gpu(model, x, indices, offsets)
    assert_same(engine(x, indices, offsets), model(x, indices, offsets))
    with pytest.raises(tg.IndexOutOfRange):
        engine(x, indices + 1, offsets)


def test_long_rows_are_merged_and_ties_keep_their_order():
    def ranks(x):
        return x.sort(stable=True, descending=True), x.topk(3)[0], x.nanmedian(1)[0]

    x = randn(1, 1100).mul(20).round()
    x[0, ::97] = torch.nan
    engine = on_gpu(ranks, x)
    assert_same(engine(x), ranks(x), 0)
    assert "sort" not in kernel_kinds(engine)


def test_rows_of_any_length_are_merged():
    engine = on_gpu(lambda x: x.argsort(stable=True), randn(2, 9), dynamic_shapes=({1: torch.export.Dim("n")},))
    for length in 1, 32, 70:
        x = randn(2, length).round()
        assert_same(engine(x), x.argsort(stable=True))
    assert kernel_kinds(engine).count("merge") == 7


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    model, x = layer(5, 40), torch.randn(4, 2, 5)
    assert_same(on_gpu(model, x)(x.numpy())[0], model(x)[0].numpy())


def test_fallbacks_branches_state_and_writes_to_inputs():
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(6))

        def forward(self, x, log):
            self.total += x
            log.mul_(2)
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.total.exp().digamma(),))

    model, logs = Busy().to(DEVICE), [torch.ones(2, device=DEVICE) for _ in range(2)]
    engine = tg.compile(model, (randn(6), logs[0]), target="cuda")
    for x in randn(6).abs(), -randn(6).abs(), randn(6):
        assert_same((engine(x, logs[0]), logs[0]), (model(x, logs[1]), logs[1]), 1e-4)


def test_bad_indices_and_divisors_raise_and_the_engine_goes_on():
    table, index, one = (
        randn(5, 3),
        torch.tensor([0, 4], device=DEVICE),
        torch.ones(2, dtype=torch.int64, device=DEVICE),
    )
    engine = on_gpu(lambda table, index, divisor: table[index // divisor], table, index, one)
    for _ in range(3):
        with pytest.raises(tg.IndexOutOfRange, match=r"Index 9 .* size 5"):
            engine(table, index * 2 + 1, one)
        with pytest.raises(tg.DivisionByZero):
            engine(table, index, one * 0)
        assert_same(engine(table, index, one), table[index])


def test_the_backend_follows_live_weights(dynamo):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 4)).eval().to(DEVICE),
        randn(2, 3, 5, 5),
    )
    fast = dynamo(model, options={"target": "cuda", "strict": True})
    for _ in range(4):
        assert_same(fast(x), model(x))
        model[3].weight.data[0, 0] += 1
        model[1].running_mean += 1


def test_the_debugger_and_engine_files(tmp_path):
    model, args = small_model("bert")
    engine = on_gpu(model, *args)
    with engine.dump(tmp_path, "encoder.layer.1*"):
        got = engine(*args)[0].cpu().numpy()
    assert np.array_equal(tg.load_dumps(tmp_path)[0]["encoder.layer.1"], got)
    engine.save(tmp_path / "a.tg")
    engine.save_report(tmp_path / "a.html")
    assert "tl.store" in (tmp_path / "a.html").read_text() and tg.load(tmp_path / "a.tg").report.target == "cuda"
    for target in None, "cpu":
        assert_same(tg.load(tmp_path / "a.tg", target=target)(*(x.cpu().numpy() for x in args))[0], got)
    model.encoder.layer[0].output.LayerNorm.eps = 0.5
    assert tg.compare(engine, model, args).first.name == "encoder.layer.0.output.LayerNorm"


def test_an_engine_warns_once_and_checks_its_first_result(empty_cache, monkeypatch, recwarn):
    cuda._warn_once.cache_clear()
    x = randn(9)
    for _ in range(2):
        on_gpu(torch.tanh, x)(x)
    assert ["experimental" in str(warning.message) for warning in recwarn].count(True) == 1
    right = arithmetic.TritonMath.function
    monkeypatch.setattr(arithmetic.TritonMath, "function", lambda m, name, y: right(m, "cos", y))
    engine = on_gpu(torch.sin, x)
    for _ in range(2):
        with pytest.raises(tg.WrongResult, match="output 0 differs"):
            engine(x)


@torch.library.custom_op("test_cuda_kernels::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)


@pytest.mark.parametrize(("function", "deny"), [(lambda x: x + torch.rand_like(x), ["rand_like"]), (jitter, [])])
def test_random_fallbacks_do_not_fail_the_first_result(function, deny):
    def model(x):
        return function(x) * 2

    engine = tg.compile(model, (x := randn(64),), target="cuda", deny=deny)
    torch.manual_seed(1)
    got = engine(x), engine(x)
    torch.manual_seed(1)
    assert_same(got, (model(x), model(x)))


@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, {"guard": "overflow"}, {"target": "cuda:0"}, {"target": "cuda:sm_70"}]
)
def test_options_that_a_gpu_lacks_are_refused(options):
    with pytest.raises(tg.OptionError, match=r"only for the CPU|no target"):
        tg.compile(torch.sin, (randn(3),), **{"target": "cuda"} | options)


def test_a_half_product_is_scaled_before_it_is_rounded():
    def scaled(a):
        return torch.addmm(a[:, :2] * 0, a, a.T, alpha=1 / 64)

    a = torch.full((2, 64), 40.0, device=DEVICE).half()
    assert on_gpu(scaled, a)(a).tolist() == [[1600] * 2] * 2


def test_ties_do_not_fail_the_first_result():
    x = randn(4, 24)
    with warnings.catch_warnings(action="ignore"):
        assert_same(x.gather(1, on_gpu(lambda x: x.relu().topk(20)[1], x)(x)).relu(), x.relu().topk(20)[0])


def test_quantized_onnx_operators():
    draw = np.random.default_rng(0)
    x = draw.integers(0, 256, (3, 300), np.uint8)
    weight = Fixed(draw.integers(-63, 64, (300, 5), np.int8))
    blocks = (Fixed(draw.integers(0, 256, (5, 2, 8), np.uint8)), Fixed(floats(5, 2)))
    for model, feed in [
        one_node("MatMulInteger", x, weight, Fixed(7, np.uint8)),
        one_node("ConvInteger", x.reshape(1, 3, 20, 15), Fixed(weight.array[:27].reshape(5, 3, 3, 3)), pads=[1] * 4),
        one_node("com.microsoft.DynamicQuantizeMatMul", floats(3, 300), weight, Fixed(0.01, np.float32)),
        one_node("com.microsoft.MatMulNBits", floats(3, 32), *blocks, K=32, N=5, block_size=16),
    ]:
        got = tg.compile(model, target="cuda")(torch.from_numpy(feed["x0"]).to(DEVICE))
        assert_results(got.cpu().numpy(), onnx_runtime(model, feed), 1e-4)
