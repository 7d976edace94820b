"""Holds a matmul that is fused with its depthwise convolution to eager PyTorch, and to the two separate kernels."""

import math

import pytest
import torch
from support.helpers import (
    assert_same,
    check,
    check_at_any_thread_count,
    hooked,
    kernel_kinds,
    long_except,
    with_specials,
    with_statistics,
)
from torch import nn

import tensorglass as tg


def block(inputs, channels, activation=nn.ReLU6, taps=3, **settings):
    expand = [nn.Conv2d(inputs, channels, 1), nn.BatchNorm2d(channels), activation()]
    depthwise = [nn.Conv2d(channels, channels, taps, groups=channels, **settings), activation()]
    return with_statistics(nn.Sequential(*expand, *depthwise))


def images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def check_fused(model, *args, **options):
    engine = check(model, *args, **options)
    assert "fuseddepthwise" in kernel_kinds(engine)
    return engine


@pytest.mark.usefixtures("each_isa")
def test_ragged_channels_and_rows_with_special_values():
    x = with_specials(torch.randn(2, 31, 19, 5), math.nan, math.inf, -math.inf).permute(0, 3, 1, 2)
    check_fused(block(5, 101, padding=1), x, guard="overflow")


SETTINGS = {
    "strided": {"activation": nn.SiLU, "taps": 5, "stride": 2, "padding": 2},
    "dilated": {"activation": nn.Hardswish, "dilation": (3, 2), "padding": (3, 1)},
    "unpadded": {"activation": nn.GELU, "taps": 7},
    "skipping": {"activation": nn.PReLU, "taps": 2, "stride": (4, 3)},
    "only padding at the edges": {"activation": nn.Identity, "padding": (4, 12)},
    "long row": {"activation": nn.LeakyReLU, "taps": (1, 15), "stride": (2, 1), "padding": (0, 7)},
}


@pytest.mark.parametrize("name", long_except(list(SETTINGS), "strided"))
def test_windows_and_activations(name):
    check_fused(block(8, 40, **SETTINGS[name]), images(1, 8, 33, 270), guard="underflow")


def test_one_engine_for_every_size_and_thread_count():
    model = block(6, 64, stride=2, padding=1)
    shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    engine = tg.compile(model, (torch.randn(2, 6, 20, 30),), dynamic_shapes=shapes, guard="overflow")
    assert "fuseddepthwise" in kernel_kinds(engine)
    for batch, height, width in (1, 1, 1), (0, 5, 5), (3, 2, 9), (1, 75, 3), (2, 61, 290):
        check_at_any_thread_count(engine, model, torch.randn(batch, 6, height, width), threads=5)


def test_a_first_layer_is_fused_and_its_weights_are_held_once():
    first = nn.Conv2d(3, 32, 3, stride=2, padding=1)
    model = nn.Sequential(first, nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 16, 1))
    engine = check_fused(model, torch.randn(2, 3, 40, 27), guard="overflow")
    assert engine.report.weight_bytes < 1.1 * sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.long
@pytest.mark.parametrize("taps", [9, 31])
def test_sequences(taps):
    layers = [nn.Conv1d(24, 48, 1), nn.SiLU(), nn.Conv1d(48, 48, taps, padding=taps // 2, groups=48)]
    check_fused(nn.Sequential(*layers), torch.randn(2, 24, 300), guard="overflow")


@pytest.mark.long
def test_a_linear_layer_over_tokens_that_are_an_image():
    linear = nn.Linear(16, 64)
    depthwise = nn.Conv2d(64, 64, 3, padding=1, groups=64)

    def model(x, rest):
        image = linear(x).transpose(1, 2).reshape(2, 64, 6, 10)
        return nn.functional.gelu(depthwise(image).flatten(2).transpose(1, 2)) + rest

    check_fused(model, torch.randn(2, 60, 16), torch.randn(2, 60, 64))


def test_a_result_that_is_used_twice_is_stored_and_gives_the_same_bits():
    model = block(16, 48, padding=1)
    x = images(1, 16, 14, 14)

    def both(x):
        expanded = model[:3](x)
        return model[3:](expanded), expanded

    apart = check(both, x)
    assert "fuseddepthwise" not in kernel_kinds(apart)
    assert torch.equal(check_fused(model, x)(x), apart(x)[0])


@pytest.mark.long
def test_a_value_between_the_layers_can_be_recorded():
    model = block(16, 48, padding=1)
    x = images(1, 16, 14, 14)
    engine = check_fused(model, x)
    with engine.record("*") as recording:
        engine(x)
    want = hooked(model, x)
    assert_same({name: torch.from_numpy(recording[0][name]) for name in want}, want)
