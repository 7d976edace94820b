"""Matmuls and convolutions in float64, held to a tolerance that no float32 step would meet."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same, check, kernel_kinds, long_except
from torch import nn
from torch.export import Dim

import tensorglass as tg

TOLERANCE = 1e-12


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_constant_and_variable_operands_use_the_microkernel(each_isa):
    layer = nn.Linear(300, 37).double()

    def model(x, w):
        y = layer(x).relu()
        return y @ w, y @ y.mT

    engine = check(model, doubles(2, 19, 300), doubles(37, 29), tolerance=TOLERANCE)
    assert kernel_kinds(engine).count("matmul") == 3


LAYERS = {
    "plain": (lambda: nn.Conv2d(19, 21, 3, padding=1), (2, 19, 9, 11), "convolution"),
    "wide": (lambda: nn.Conv2d(64, 64, 3, padding=1), (1, 64, 24, 24), "convolution"),
    "first": (lambda: nn.Conv2d(3, 21, 7, 2, 3), (1, 3, 19, 23), "convolution"),
    "depthwise": (lambda: nn.Conv2d(37, 37, 5, 2, 2, groups=37), (2, 37, 9, 11), "depthwise"),
    "transposed": (lambda: nn.ConvTranspose1d(18, 17, 4, 2, 1), (2, 18, 13), "convolution"),
}


@pytest.mark.parametrize("name", long_except(LAYERS, "plain"))
def test_convolutions_use_the_microkernels(each_isa, name):
    layer, shape, kind = LAYERS[name]
    layer = layer().double()
    channels_last = doubles(*shape).movedim(1, -1).contiguous()
    assert kind in kernel_kinds(check(lambda x: layer(x.movedim(-1, 1)), channels_last, tolerance=TOLERANCE))


@pytest.mark.long
def test_attention_with_a_dynamic_length():
    def model(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True), (x @ x.mT).softmax(-1) @ x

    engine = tg.compile(model, (doubles(2, 3, 40, 12),), dynamic_shapes=({2: Dim("length")},), strict=True)
    assert "matmul" in kernel_kinds(engine)
    for length in (2, 9, 170):
        x = doubles(2, 3, length, 12)
        assert_same(engine(x), model(x), TOLERANCE)


def test_a_lower_precision_leaves_float64_alone():
    with pytest.warns(tg.TensorglassWarning, match="no product"):
        check(nn.Linear(64, 32).double(), doubles(5, 64), tolerance=TOLERANCE, precision="int8")
