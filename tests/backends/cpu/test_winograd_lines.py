"""Holds Winograd's 1-D convolution to eager PyTorch's direct one."""

import pytest
import torch
from support.helpers import assert_same, check, kernel_kinds, long_except
from torch import nn

import tensorglass as tg


@pytest.mark.usefixtures("each_isa")
def test_ragged_channels_and_length_with_an_epilogue():
    layer = nn.Conv1d(37, 275, 7, padding=(4,), dilation=3)
    x = torch.randn(2, 37, 131)
    rest = torch.randn_like(layer(x))

    def model(x, rest):
        return torch.cat([(layer(x) + rest).relu(), rest], 1)

    engine = tg.compile(model, (x, rest), guard="overflow")
    assert_same(engine(x, rest), model(x, rest))
    assert "winogradline" in kernel_kinds(engine)


@pytest.mark.parametrize("taps", long_except([3, 4, 5, 6, 11], 3, 11))
def test_one_engine_for_every_length(taps):
    dilation = taps % 4 + 1
    layer = nn.Conv1d(32, 48, taps, padding=taps // 2 * dilation, dilation=dilation)
    shapes = (dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC),)
    engines = [
        tg.compile(layer, (torch.randn(2, 32, 100),), dynamic_shapes=shapes, guard="underflow", threads=threads)
        for threads in (1, 3)
    ]
    assert "winogradline" in kernel_kinds(engines[0])
    for batch, length in (1, 1), (3, 2), (2, 21), (1, 193), (2, 700):
        x = torch.randn(batch, 32, length)
        assert_same(engines[0](x), layer(x))
        assert torch.equal(engines[0](x), engines[1](x))


@pytest.mark.parametrize(
    ("filter_shape", "image", "is_line"),
    [((5, 1), (80, 1), True), ((1, 5), (3, 40), True), ((5, 1), (40, 3), False)],
)
def test_an_image_counts_if_the_filter_slides_along_its_last_axis(filter_shape, image, is_line):
    engine = check(nn.Conv2d(32, 32, filter_shape), torch.randn(2, 32, *image))
    assert ("winogradline" in kernel_kinds(engine)) == is_line


def test_the_option_turns_it_off():
    engine = check(nn.Conv1d(32, 32, 3), torch.randn(1, 32, 200), winograd=False)
    assert "winogradline" not in kernel_kinds(engine)


@pytest.mark.parametrize("name", long_except(["7 by 2", "11 by 4", "6 by 2"], "7 by 2"))
def test_a_first_layer_with_a_large_filter_for_every_image_size(name):
    taps, stride = map(int, name.split(" by "))
    model = nn.Sequential(nn.Conv2d(3, 40, taps, stride, padding=(taps // 2, 2)), nn.ReLU(), nn.Conv2d(40, 16, 1))
    shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    engine = tg.compile(model, (torch.randn(2, 3, 50, 60),), dynamic_shapes=shapes, guard="overflow")
    assert "winogradline" in kernel_kinds(engine)
    for batch, height, width in (1, 1, 11), (2, 37, 18), (1, 64, 131):
        x = torch.randn(batch, 3, height, width)
        assert_same(engine(x), model(x))
