"""Convolutions with few channels or small groups, which run with their channels first."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same, check, kernel_kinds, long_except, with_specials
from torch import nn
from torch.export import Dim

import tensorglass as tg

LAYERS = {
    "groups": (lambda: nn.Conv2d(12, 21, (3, 4), (2, 3), (1, 5), (2, 1), groups=3), (2, 12, 17, 61)),
    "blur": (lambda: nn.Conv2d(3, 3, 11, padding=5, groups=3), (1, 3, 23, 300)),
    "strips": (lambda: nn.Conv3d(4, 2, (2, 3, 4), (1, 1, 2), 1, groups=2), (2, 4, 3, 19, 41)),
    "multiplier": (lambda: nn.Conv2d(20, 40, 3, 2, 1, groups=20), (2, 20, 14, 15)),
    "pointwise": (lambda: nn.Conv2d(40, 2, 1, 2), (1, 40, 13, 18)),
    "filter": (lambda: nn.Conv1d(2, 5, 33, 4, 40, 3), (2, 2, 9000)),
    "volume": (lambda: nn.Conv3d(2, 3, 3, (2, 1, 2), (2, 1, 0), (2, 1, 1)), (2, 2, 7, 6, 21)),
    "doubles": (lambda: nn.Conv2d(4, 7, 3, (1, 2), 1).double(), (1, 4, 9, 37)),
}


@pytest.mark.parametrize("name", long_except(LAYERS, "groups", "strips"))
def test_one_kernel_has_the_convolution_and_its_epilogue(each_isa, name):
    make, shape = LAYERS[name]
    layer = make()
    x = torch.randn(shape, dtype=layer.weight.dtype)
    tolerance = 1e-12 if x.dtype is torch.float64 else 1e-5
    engine = check(nn.Sequential(layer, nn.ReLU()), x, tolerance=tolerance, guard="overflow")
    assert kernel_kinds(engine) == ["planarconvolution"]


def test_infinities_and_nans_stay_within_their_windows():
    x = torch.randn(1, 8, 12, 20)
    x[0, 1, 4, 0] = torch.inf
    x[0, 6, 7, 19] = torch.nan
    check(nn.Conv2d(8, 8, 3, padding=1, groups=4), x)
    check(nn.Conv2d(8, 8, 2, 2, groups=4), with_specials(x, torch.inf))


def test_a_chain_stays_planar_and_absorbs_its_padding():
    first, second = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 3, 3, padding=1)
    engine = check(lambda x: second(first(F.pad(x, (2, 0, 1, 1))).tanh()) + x, torch.randn(2, 3, 9, 18))
    assert kernel_kinds(engine) == ["planarconvolution"] * 2


def test_dynamic_images_and_variable_filters():
    def model(x, w):
        return F.conv2d(x, w, stride=(1, 2), padding=2, groups=2)

    w = torch.randn(6, 2, 3, 3)
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, None)
    engine = tg.compile(model, (torch.randn(2, 4, 20, 30), w), dynamic_shapes=shapes, strict=True, guard="overflow")
    assert kernel_kinds(engine) == ["planarconvolution"]
    for shape in [(2, 4, 2, 3), (3, 4, 19, 33), (2, 4, 9, 700)]:
        x = torch.randn(shape)
        assert_same(engine(x, w), model(x, w))


def test_a_first_layer_keeps_its_channels_last_for_the_next():
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32))
    assert "planarconvolution" not in kernel_kinds(check(model, torch.randn(1, 3, 32, 32)))


def test_each_phase_of_a_transposed_convolution_is_written_in_place():
    x = torch.randn(2, 6, 9, 20)
    x[0, 1, 4, 5] = torch.inf
    engine = check(nn.ConvTranspose2d(6, 4, (3, 5), 2, 1, 1, groups=2, dilation=(1, 3)), x, guard="overflow")
    assert kernel_kinds(engine) == [*["planarconvolution"] * 4, "loop"]
