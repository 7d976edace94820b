"""The kernels for weights that are stored as integers or as float16, on every ISA."""

import numpy as np
import pytest
import torch
from support.onnx_models import Fixed, one_node

import tensorglass as tg
from tensorglass.backends.cpu.isa import ISAS

# An ISA or an instruction that this machine lacks is spelled out in others, with the same layouts.
PLAIN_TARGETS = [f"cpu:{isa}" for isa in ISAS]
TARGETS = [*PLAIN_TARGETS, "cpu:avx2+vnni", "cpu:neon+dotprod"]


def convolved(x, w, x_zero, w_zero, **settings):
    x, w = (torch.from_numpy(y.astype(float)) for y in (x.astype(int) - x_zero, w.astype(int) - w_zero))
    return torch.conv2d(x, w, **settings).numpy()


def activations(draw, dtype, zero, shape):
    """Yield inputs for each of the kernel's paths: near the zero point, with a few outliers, and at both extremes."""
    info = np.iinfo(dtype)
    near = np.clip(zero + draw.integers(-9, 9, shape), info.min, info.max)
    extremes = draw.choice([info.min, info.max], shape)
    for x in near, np.where(draw.random(shape) < 0.02, extremes, near), extremes, np.full(shape, info.max):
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
