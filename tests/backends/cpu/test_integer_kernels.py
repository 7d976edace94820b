"""The kernels for weights that are stored as integers or as float16, on every ISA."""

import re
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from support.assembly import VECTOR_ON_STACK, innermost_loops
from support.onnx_models import Fixed, one_node

import tensorglass as tg
from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.codegen import helper_module
from tensorglass.backends.cpu.isa import ISAS, Tile, select_target
from tensorglass.backends.cpu.kernels.integer_microkernels import IntegerMicrokernel, Multiplier, tile_for
from tensorglass.backends.cpu.kernels.integer_winograd import IntegerWinograd
from tensorglass.backends.cpu.kernels.integer_winograd_microkernels import MultiplyPoints
from tensorglass.ir.types import DType

# An ISA or an instruction that this machine lacks is spelled out in others, with the same layouts.
PLAIN_TARGETS = [f"cpu:{isa}" for isa in ISAS]
TARGETS = ["cpu:avx2", "cpu:neon", "cpu:avx2+vnni", "cpu:neon+dotprod"]
TARGETS += [pytest.param(name, marks=pytest.mark.long) for name in ("cpu:avx512", "cpu:avx512+vnni", "cpu:generic")]


def convolved(x, w, x_zero, w_zero, **settings):
    x, w = (torch.from_numpy(y.astype(float)) for y in (x.astype(int) - x_zero, w.astype(int) - w_zero))
    return torch.conv2d(x, w, **settings).numpy()


def activations(draw, dtype, zero, shape):
    """Yield inputs for each multiplier: near the zero point, with a few outliers, spread out, and at the extremes."""
    info = np.iinfo(dtype)
    near = np.clip(zero + draw.integers(-9, 9, shape), info.min, info.max)
    extremes = draw.choice([info.min, info.max], shape)
    spread = np.clip(zero + draw.integers(-60, 60, shape), info.min, info.max)
    with_outliers = (np.where(draw.random(shape) < 0.01, extremes, x) for x in (near, spread))
    for x in near, *with_outliers, extremes, np.full(shape, info.max):
        yield x.astype(dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("x_type", "w_type", "channels", "filters", "groups"),
    [(np.uint8, np.int8, 21, 50, 1), (np.int8, np.uint8, 6, 10, 2), (np.int8, np.int8, 19, 19, 19)],
)
def test_integer_convolutions_are_exact(target, x_type, w_type, channels, filters, groups):
    draw = np.random.default_rng(0)
    info = np.iinfo(w_type)
    w = draw.integers(info.min, info.max, (filters, channels // groups, 3, 3), w_type, endpoint=True)
    w[0], w[1] = info.max, info.min  # The largest products, which must not saturate.
    x_zero = 100
    w_zero = 0 if groups == 1 else 7
    shape = (2, channels, 9, 14)
    operands = (np.zeros(shape, x_type), Fixed(w), Fixed(x_zero, x_type), Fixed(w_zero, w_type))
    model, _ = one_node("ConvInteger", *operands, group=groups, pads=[1, 1, 1, 1], strides=[1, 2], dynamic=[0, 3])
    engine = tg.compile(model, target=target, guard="overflow")
    for x in activations(draw, x_type, x_zero, shape):
        want = convolved(x, w, x_zero, w_zero, groups=groups, padding=1, stride=(1, 2))
        np.testing.assert_array_equal(engine(x), want)


@pytest.mark.parametrize("target", ["cpu", "cpu:avx2", pytest.param("cpu:avx2+vnni", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("x_type", "w_type", "x_zero", "channels", "filters", "groups", "pad"),
    [(np.uint8, np.int8, 255, 288, 32, 1, 1), (np.int8, np.uint8, 3, 64, 80, 2, 0)],
)
def test_winograd_convolutions_are_exact(target, x_type, w_type, x_zero, channels, filters, groups, pad, empty_cache):
    draw = np.random.default_rng(0)
    info = np.iinfo(w_type)
    w = draw.integers(info.min, info.max, (filters, channels // groups, 3, 3), w_type, endpoint=True)
    w[0], w[1] = info.max, info.min  # The largest sums, which pass 2**25 over all the channels.
    w_zero = 0 if groups == 1 else 7
    operands = (np.zeros((1, channels, 17, 22), x_type), Fixed(w), Fixed(x_zero, x_type), Fixed(w_zero, w_type))
    model, _ = one_node("ConvInteger", *operands, group=groups, pads=[pad] * 4, dynamic=[0, 3])
    with mock.patch.object(IntegerWinograd, "emit", autospec=True, side_effect=IntegerWinograd.emit) as emit:
        engine = tg.compile(model, target=target, guard="overflow")
    assert emit.called == engine.report.target.startswith("cpu:avx")
    for shape in (3, channels, 17, 22), (1, channels, 17, 3):
        for x in *activations(draw, x_type, x_zero, shape), np.full(shape, np.iinfo(x_type).min, x_type):
            np.testing.assert_array_equal(engine(x), convolved(x, w, x_zero, w_zero, groups=groups, padding=pad))


@pytest.mark.parametrize("target", ["cpu", "cpu:avx2", "cpu:neon"])
@pytest.mark.parametrize(("dtype", "zero", "columns"), [(np.uint8, 7, 64), (np.int8, -101, 48), (np.uint8, 255, 32)])
def test_an_epilogue_rounds_and_saturates_as_quantize_linear_does(target, dtype, zero, columns):
    scales = np.resize(np.float32([0.5, -0.5, 0.25, 3e4, -3e9, 1e38, np.inf, np.nan, -1.5]), columns)
    name = np.dtype(dtype).name
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        net (uint8[256, 1] x) => ({name}[256, {columns}] y) <float one = {{1}}, {name} zero = {{{zero}}}> {{
            sums = MatMulInteger (x, ones)
            floats = Cast <to = 1> (sums)
            scaled = Mul (floats, scales)
            rounded = QuantizeLinear (scaled, one, zero)
            again = DequantizeLinear (rounded, one, zero)
            total = Add (again, floats)
            y = QuantizeLinear (total, one, zero)
        }}""")
    constants = {"ones": np.ones((1, columns), np.int8), "scales": scales}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in constants.items())
    x = np.arange(256, dtype=np.uint8)[:, None]

    def quantized(y):
        return np.clip(np.rint(np.nan_to_num(y, nan=-1e9)) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)

    with np.errstate(all="ignore"):
        rounded = quantized(x * scales)
    np.testing.assert_array_equal(tg.compile(model, target=target)(x), quantized(rounded - zero + x))
    model.graph.output[0].name = "rounded"
    np.testing.assert_array_equal(tg.compile(model, target=target)(x), rounded)


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 255), (np.int8, -128), (np.int8, 3)])
def test_integer_matmuls_that_read_their_rows_in_place_are_exact(dtype, zero):
    draw = np.random.default_rng(0)
    w = draw.integers(-128, 128, (48, 320), np.int8)
    w[:, 0], w[:, 1] = 127, -128
    model, _ = one_node("MatMulInteger", np.zeros((1, 48), dtype), Fixed(w), Fixed(zero, dtype), dynamic=[0])
    engine = tg.compile(model, guard="overflow")
    for rows in 1, 5, 203:
        for x in activations(draw, dtype, zero, (rows, 48)):
            np.testing.assert_array_equal(engine(x), (x.astype(int) - zero) @ w)


@pytest.mark.parametrize(
    ("target", "multiplier", "instruction"),
    [
        ("cpu:avx2", Multiplier.BYTE_SUMS, "vpmaddubsw"),
        ("cpu:avx2", Multiplier.BYTE_PAIRS, "vpmaddubsw"),
        ("cpu:avx2", Multiplier.HALF_PAIRS, "vpmaddwd"),
        ("cpu:avx512", Multiplier.BYTE_SUMS, "vpmaddubsw"),
        ("cpu:avx2+vnni", Multiplier.DOT, "vpdpbusd"),
        ("cpu:avx512+vnni", Multiplier.DOT, "vpdpbusd"),
        ("cpu:neon+dotprod", Multiplier.DOT, "sdot"),
    ],
)
def test_integer_microkernels_keep_their_accumulators_in_registers(target, multiplier, instruction):
    target = select_target(target).as_built()
    tile = tile_for(target.isa, Tile(*target.isa.tiles[0], target.isa.lanes).width, multiplier)
    text = assembly(helper_module(IntegerMicrokernel(tile, multiplier, DType.I8, tile.width), target))
    loops = [loop for loop in innermost_loops(text) if instruction in loop]
    assert loops and not any(re.search(VECTOR_ON_STACK, loop) for loop in loops)


@pytest.mark.parametrize("target", ["cpu:avx2+vnni", "cpu:avx512+vnni"])
def test_winograd_multiplies_and_adds_in_one_instruction(target):
    target = select_target(target).as_built()
    text = assembly(helper_module(MultiplyPoints(target.isa.tile_of_width(2 * target.isa.lanes), 64), target))
    loops = [loop for loop in innermost_loops(text) if "vpdpwssd" in loop]
    assert loops and "vpmaddwd" not in text and not any(re.search(VECTOR_ON_STACK, loop) for loop in loops)


@pytest.mark.parametrize("target", PLAIN_TARGETS)
def test_blocks_keep_their_scales_and_zero_points(target):
    draw = np.random.default_rng(0)
    x = draw.standard_normal((11, 320)).astype(np.float32)
    values, zeros = (draw.integers(0, 16, (50, count), np.uint8) for count in (320, 10))
    scales = draw.uniform(-1, 1, (50, 10)).astype(np.float32)
    packed, packed_zeros = (y[:, ::2] | y[:, 1::2] << 4 for y in (values, zeros))
    operands = (x, Fixed(packed.reshape(50, 10, 16)), Fixed(scales), Fixed(packed_zeros))
    model, _ = one_node("com.microsoft.MatMulNBits", *operands, K=320, N=50, block_size=32)
    want = x @ ((values.astype(float) - zeros.repeat(32, 1)) * scales.repeat(32, 1)).T
    np.testing.assert_allclose(tg.compile(model, target=target, guard="overflow")(x), want, atol=1e-4 * want.max())


@pytest.mark.parametrize("target", PLAIN_TARGETS)
def test_every_float16_weight_is_widened_exactly(target):
    weight = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(1, -1)
    model, feed = one_node("MatMul", np.ones((1, 1), np.float16), Fixed(weight))
    engine = tg.compile(model, target=target)
    np.testing.assert_array_equal(engine(**feed), weight)
    assert engine.report.weight_bytes < 1.1 * weight.nbytes
