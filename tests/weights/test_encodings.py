"""An engine holds each weight once, in the encoding that the model or the user chose."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from support.helpers import kernel_kinds
from support.onnx_models import onnx_runtime
from torch import nn

import tensorglass as tg
from tensorglass.program.container import Container


def error(got, want):
    got, want = (np.asarray(x.detach().float() if torch.is_tensor(x) else x, float) for x in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def recompiled(engine, folder):
    """Save an engine, and compile it again from the weights that it holds, as on another kind of CPU."""
    engine.save(folder / "model.tg")
    return tg.load(folder / "model.tg", target="cpu:generic")


def exported(model, x, opset=17):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (x,), file, input_names=["x"], dynamo=False, opset_version=opset)
    return onnx.load_from_string(file.getvalue())


def stored_bytes(model):
    return sum(tensor.ByteSize() for tensor in model.graph.initializer)


class Product(nn.Module):
    def __init__(self, multiply, *shape):
        super().__init__()
        self.multiply = multiply
        self.weight = nn.Parameter(torch.randn(shape) / 16)

    def forward(self, x):
        return self.multiply(x, self.weight)


LAYERS = {
    "linear": lambda: nn.Linear(128, 192),
    "left": lambda: Product(lambda x, w: w @ x.transpose(1, 2), 192, 128),
    "experts": lambda: Product(torch.bmm, 3, 128, 96),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("dtype", "precision", "bits", "tolerance"),
    [(torch.float16, "float32", 16, 1e-3), (torch.bfloat16, "int8", 8, 0.02), (torch.float32, "int4", 4.5, 0.1)],
)
def test_a_weight_on_either_side_is_held_once(layer, dtype, precision, bits, tolerance, tmp_path):
    model, x = LAYERS[layer]().to(dtype), torch.randn(3, 5, 128).to(dtype)
    engine = tg.compile(model, (x,), precision=precision)
    assert engine.report.weight_bytes < 1.2 * model.weight.numel() * bits / 8
    assert error(engine(x), model(x)) < tolerance
    if layer == "linear":
        assert error(recompiled(engine, tmp_path)(x), model(x)) < tolerance


def test_pytorch_reads_back_the_quantized_weights_of_a_16_bit_model():
    model, x = nn.Linear(64, 48).bfloat16(), torch.randn(3, 64).bfloat16()
    engine = tg.compile(model, (x,), precision="int8")
    with torch.enable_grad(), pytest.warns(tg.TensorglassWarning, match="runs in PyTorch"):
        assert error(engine(x.clone().requires_grad_()), model(x)) < 0.02


@pytest.mark.parametrize("is_linear", [True, False])
def test_weight_norm_is_held_once(is_linear):
    layer, x = (
        (nn.Linear(128, 96), torch.randn(5, 128))
        if is_linear
        else (nn.Conv1d(64, 96, 5, groups=2), torch.randn(2, 64, 9))
    )
    model = nn.utils.parametrizations.weight_norm(layer)
    engine = tg.compile(model, (x,))
    assert engine.report.weight_bytes < 1.1 * model.weight.nbytes
    assert error(engine(x), model(x)) < 1e-6


class Mobile(nn.Module):
    """A stem, an inverted residual block, a pool, a concatenation and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 48, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        depthwise = nn.Conv2d(192, 192, 3, padding=1, groups=192)
        self.block = nn.Sequential(nn.Conv2d(48, 192, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(192, 48, 1))
        self.wide = nn.Conv2d(48, 144, 3, padding=1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, 48))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x)
        return self.head(torch.cat([x, self.wide(x)], 1))


@pytest.mark.parametrize(
    ("style", "activations", "per_channel"),
    [("QDQ", "QUInt8", True), ("QDQ", "QInt8", False), ("QOperator", "QUInt8", False)],
)
def test_a_quantized_file_stays_in_integers(style, activations, per_channel, tmp_path):
    model, x = Mobile(), torch.randn(2, 3, 32, 32)
    feed = {"x": x.numpy()}

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(exported(model, x), tmp_path / "float.onnx")
    settings = {"per_channel": per_channel, "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "small.onnx", Reader(), quantization.QuantFormat[style], **settings
    )
    small = onnx.load(tmp_path / "small.onnx")
    engine = tg.compile(small)
    assert error(engine(**feed), model(x)) < 1.3 * error(onnx_runtime(small, feed)[0], model(x))
    assert set(kernel_kinds(engine)) == {"integermatmul", "integerdepthwise", "loop"}
    assert engine.report.weight_bytes < 1.25 * stored_bytes(small)
    if per_channel:
        assert error(recompiled(engine, tmp_path)(**feed), engine(**feed)) < 0.01
        assert bytes(Container(tmp_path / "model.tg").section("graph")).startswith(b"x")  # It is compressed.


def test_a_branch_waits_for_its_sum_in_8_bits():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        net (uint8[4096, 16] x) => (uint8[4096, 64] y) <float step = {0.5}, uint8 zero = {128}, int8 none = {0}> {
            left = QLinearMatMul (x, step, zero, u, step, none, step, zero)
            right = QLinearMatMul (x, step, zero, v, step, none, step, zero)
            a = DequantizeLinear (left, step, zero)
            b = DequantizeLinear (right, step, zero)
            total = Add (a, b)
            y = QuantizeLinear (total, step, zero)
        }""")
    draw = np.random.default_rng(0)
    weights = (onnx.numpy_helper.from_array(draw.integers(-2, 3, (16, 64), np.int8), name) for name in "uv")
    model.graph.initializer.extend(weights)
    feed = {"x": draw.integers(120, 136, (4096, 16), np.uint8)}
    engine = tg.compile(model, threads=1)
    np.testing.assert_array_equal(engine(**feed), onnx_runtime(model, feed)[0])
    assert engine.report.arena_bytes < 2 * 4096 * 64


def test_a_float16_file_keeps_its_weights_and_rounds_only_its_result():
    model, x = Mobile().half().float(), torch.randn(2, 3, 32, 32).half()
    small = convert_float_to_float16(exported(model, x.float()), min_positive_val=6e-8)
    engine = tg.compile(small)
    np.testing.assert_allclose(engine(x.numpy()), model(x.float()).detach(), rtol=2**-10, atol=1e-6)
    assert engine.report.weight_bytes < 1.25 * stored_bytes(small)


def test_a_cast_to_float16_still_rounds():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        net (float[1] x) => (float[1] y) { half = Cast <to = 10> (x)  same = Relu (half)  y = Cast <to = 1> (same) }""")
    assert tg.compile(model)(np.float32([2049])) == 2048


@pytest.mark.parametrize(("element", "block"), [("INT4", 32), ("UINT4", 64), ("INT8", 32), ("INT8", 0)])
def test_weights_that_alone_are_quantized_stay_small(element, block, tmp_path):
    draw = np.random.default_rng(0)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element))
    shape = (256 // block, 96) if block else (96,)
    values, zeros = (draw.integers(0, 8, size) - 4 * (element != "UINT4") for size in ((256, 96), shape))
    scales = draw.uniform(0.5, 1, shape).astype(np.float32)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        net (float[n, 256] x) => (float[n, 96] y) {{
            w = DequantizeLinear <axis = {0 if block else 1}, block_size = {block}> (q, scale, zero)
            y = MatMul (x, w)
        }}""")
    arrays = {"q": values.astype(dtype), "scale": scales, "zero": zeros.astype(dtype)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    if block:
        scales, zeros = scales.repeat(block, 0), zeros.repeat(block, 0)
    x = draw.standard_normal((7, 256)).astype(np.float32)
    engine = tg.compile(model)
    for each in engine, recompiled(engine, tmp_path):
        assert error(each(x), x @ ((values - zeros) * scales)) < (1e-4 if block else 1e-6)
    assert engine.report.weight_bytes < 1.25 * stored_bytes(model)
    assert ("blockmatmul" in kernel_kinds(engine)) == bool(block)
