"""What the CPU has beyond plain graphs either runs on a GPU, or is refused by name when it is compiled."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.gpus import DEVICE, runs_kernels
from support.helpers import assert_same
from support.onnx_models import Fixed, assert_results, draw, floats, one_node, onnx_runtime, parse

import tensorglass as tg

pytestmark = [runs_kernels, pytest.mark.filterwarnings("ignore:The CUDA target is experimental")]
ONNX_WITH_CONTROL = {
    "NonZero": "net (float[n] x) => (int64[1, m] y) { y = NonZero(x) }",
    "Loop": """net (float[4] x, int64 n) => (float[4] y) {
        y = Loop <body = step (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
            b = Add(a, a)
            on = Identity(go)
        }> (n, , x)
    }""",
    "NonMaxSuppression": """net (float[1, 9, 4] x, float[1, 1, 9] s) => (int64[m, 3] y) <int64[1] most = {5}> {
        y = NonMaxSuppression(x, s, most)
    }""",
}


@pytest.mark.parametrize("operator", ONNX_WITH_CONTROL)
def test_onnx_loops_and_late_sizes_are_refused(operator, tmp_path):
    model = parse(ONNX_WITH_CONTROL[operator])
    with pytest.raises(tg.UnsupportedOperator, match=operator):
        tg.compile(model, target="cuda")
    tg.compile(model).save(tmp_path / "a.tg")
    with pytest.raises(tg.UnsupportedOperator, match=operator):
        tg.load(tmp_path / "a.tg", target="cuda")


def halved_until_small(x):
    return torch.while_loop(lambda x: x.abs().sum() > 1, lambda x: (x / 2,), (x,))[0] + 1


@pytest.mark.parametrize(("model", "operator"), [(lambda x: x[x > 0] * 2, "index"), (halved_until_small, "while_loop")])
def test_pytorch_loops_and_late_sizes_fall_back_by_name(model, operator):
    x = torch.randn(9).to(DEVICE)
    engine = tg.compile(model, (x,), target="cuda")
    assert_same(engine(x), model(x))
    assert operator in engine.report.fallbacks[0].operator
    with pytest.raises(tg.UnsupportedOperator, match=operator):
        tg.compile(model, (x,), target="cuda", strict=True)


def test_encoded_weights_are_decoded():
    table = Fixed(draw.integers(-8, 8, (9, 32)).astype(ml_dtypes.int4))
    for model, feed in [
        one_node("MatMul", floats(3, 80).astype(np.float16), Fixed(floats(80, 5), np.float16)),
        one_node("com.microsoft.GatherBlockQuantized", table, np.array([0, 8, 3]), Fixed(floats(9, 2)), block_size=16),
        one_node("DequantizeLinear", table, np.array(0.5, np.float32)),
    ]:
        got = tg.compile(model, target="cuda")(*feed.values())
        assert_results(got, onnx_runtime(model, feed), 1e-3)


@pytest.mark.parametrize("task", ["Embedder", "Reranker", "LanguageModel", "Transcriber"])
def test_tasks_are_refused_before_their_model_is_read(task, tmp_path):
    with pytest.raises(tg.OptionError, match=f"{task}.* only on the CPU"):
        getattr(tg, task)(tmp_path, target="cuda")
