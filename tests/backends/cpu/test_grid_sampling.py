"""The kernel of grid sampling, in both layouts."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.helpers import LONG, assert_same, check, kernel_kinds, long_except, with_specials
from torch.export import Dim

import tensorglass as tg
from tensorglass.backends.cpu.backend import CpuBackend

SETTINGS = [*map("-".join, itertools.product(("nearest", "bilinear", "bicubic"), ("zeros", "border", "reflection")))]


def warped_grid(*samples):
    """Make a grid that reaches beyond the image, and whose first rows stay well inside it."""
    grid = torch.rand(*samples, len(samples) - 1) * 2.6 - 1.3
    grid[:, : samples[1] // 2] *= 0.3
    return grid


@pytest.mark.parametrize("setting", long_except(SETTINGS, "bilinear-zeros"))
def test_one_kernel_samples_planes_or_pixels(each_isa, setting):
    mode, padding = setting.split("-")

    def model(x, pixels, grid):
        planar = F.grid_sample(x, grid, mode, padding, align_corners=False)
        return planar, F.grid_sample(pixels.movedim(-1, 1), grid, mode, padding, align_corners=True).movedim(1, -1)

    x = with_specials(torch.randn(2, 3, 9, 11), torch.inf, torch.nan)
    for guard in ("overflow", "underflow") if LONG else ("overflow",):
        engine = check(model, x, torch.randn(2, 7, 6, 19), warped_grid(2, 21, 17), guard=guard)
    assert kernel_kinds(engine).count("sampling") == 2


@pytest.mark.parametrize("dtype", long_except([torch.float32, torch.float64], torch.float32))
def test_volumes_and_strided_images(dtype):
    def model(x, grid):
        return [F.grid_sample(y, grid, align_corners=False) for y in (x, x[..., ::2], x.flip(2), x[..., :1])]

    tolerance = 1e-5 if dtype is torch.float32 else 1e-12
    check(model, torch.randn(1, 2, 4, 5, 6).to(dtype), warped_grid(1, 4, 5, 7).to(dtype), tolerance=tolerance)


@pytest.mark.long
@pytest.mark.parametrize("channels", [2, 16])
def test_dynamic_images_and_grids(channels):
    def model(x, grid):
        return F.grid_sample(x, grid, "bicubic", align_corners=False)

    shapes = (dict.fromkeys((2, 3), Dim.DYNAMIC), dict.fromkeys((1, 2), Dim.DYNAMIC))
    example = (torch.randn(1, channels, 8, 9), warped_grid(1, 10, 11))
    engine = tg.compile(model, example, dynamic_shapes=shapes, strict=True, guard="overflow")
    for space, samples in [((2, 2), (3, 5)), ((40, 3), (2, 2)), ((31, 50), (40, 70))]:
        arguments = (torch.randn(1, channels, *space), warped_grid(1, *samples))
        assert_same(engine(*arguments), model(*arguments), 1e-4)


def test_a_saved_engine_keeps_the_operator(tmp_path):
    x, grid = torch.randn(1, 2, 5, 6), warped_grid(1, 4, 4)
    engine = check(lambda x, grid: F.grid_sample(x, grid, "bicubic", "reflection", True), x, grid)
    engine.save(tmp_path / "warp.tg")
    assert_same(torch.as_tensor(tg.load(tmp_path / "warp.tg", target="cpu:generic")(x, grid)), engine(x, grid))


@pytest.mark.parametrize("setting", long_except(SETTINGS[::4], "nearest-zeros"))
def test_the_expansion_for_other_backends(setting, monkeypatch):
    monkeypatch.setattr(CpuBackend, "has_image_kernels", False)
    x, grid = with_specials(torch.randn(2, 3, 5, 6), torch.nan), warped_grid(2, 4, 7)
    engine = check(lambda x, grid: F.grid_sample(x, grid, *setting.split("-"), align_corners=False), x, grid)
    assert set(kernel_kinds(engine)) == {"loop"}
