"""Holds each form of Winograd's 2-D convolution to eager PyTorch's direct one."""

import pytest
import torch
from support.helpers import check, check_at_any_thread_count, kernel_kinds, long_except
from torch import nn

import tensorglass as tg


@pytest.mark.usefixtures("each_isa")
def test_a_small_image_has_its_weights_transformed_in_each_call():
    layer = nn.Conv2d(259, 131, 3, padding=1)
    engine = check(layer, torch.randn(1, 259, 10, 11), guard="overflow")
    assert "winogradmatmul" in kernel_kinds(engine)
    assert engine.report.weight_bytes < 1.2 * layer.weight.nbytes


@pytest.mark.long
def test_one_engine_that_transforms_its_weights_for_every_size_and_thread_count():
    layer = nn.Conv2d(192, 192, 3, padding=1)
    shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    engine = tg.compile(layer, (torch.randn(2, 192, 7, 7),), dynamic_shapes=shapes, guard="underflow")
    assert "winogradmatmul" in kernel_kinds(engine)
    for batch, height, width in (1, 1, 1), (0, 7, 7), (3, 5, 9), (2, 17, 21):
        check_at_any_thread_count(engine, layer, torch.randn(batch, 192, height, width), threads=40)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(
    ("stride", "width", "kind"),
    [
        (2, 38, "winogradconvolution"),
        pytest.param(1, 58, "winogradconvolution", marks=pytest.mark.long),
        pytest.param(2, 34, "winogradoutput", marks=pytest.mark.long),
    ],
)
def test_ragged_sizes_and_an_epilogue(stride, width, kind):
    layer = nn.Conv2d(37, 53, 3, stride, padding=(2, 1))
    x = torch.randn(2, 15, width, 37)
    rest = torch.randn(2, 16 // stride + 1, (width - 1) // stride + 1, 53)

    def model(x, rest):
        y = layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return torch.cat([(y + rest).relu(), rest], -1)

    assert kind in kernel_kinds(check(model, x, rest, guard="overflow"))


@pytest.mark.parametrize("stride", long_except([1, 2], 1))
def test_one_kernel_for_every_size_and_thread_count(stride):
    model = nn.Sequential(nn.Conv2d(32, 96, 3, stride, padding=1), nn.Conv2d(96, 16, 1))
    shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    engine = tg.compile(model, (torch.randn(2, 32, 20, 20),), dynamic_shapes=shapes, guard="underflow")
    assert "winogradconvolution" in kernel_kinds(engine)
    for batch, height, width in (1, 1, 1), (0, 7, 7), (3, 5, 2), (2, 31, 45):
        check_at_any_thread_count(engine, model, torch.randn(batch, 32, height, width), threads=7)
