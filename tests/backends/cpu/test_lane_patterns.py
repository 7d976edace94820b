"""Loads through clamped, reflected, wrapped and divided indices, which are made of contiguous loads and shuffles."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import LONG, assert_same, check, kernel_kinds, long_except
from torch.export import Dim

import tensorglass as tg
from tensorglass.backends.cpu.builder import Pointer

GUARDS = ("overflow", "underflow") if LONG else ("overflow",)


def irregular_reads(x):
    pads = [F.pad(x, (3, 2, 1, 1), mode) for mode in ("reflect", "replicate", "circular")]
    pools = [F.max_pool2d(x, (1, 3), (1, 2), (0, 1)), F.max_pool2d(x, (1, 5), (1, 5))]
    return *pads, *pools, F.pixel_shuffle(x, 2), x.repeat_interleave(4, -1)


@pytest.mark.parametrize("width", long_except([5, 16, 43, 91, 200], 91))
def test_no_load_leaves_its_tensor(each_isa, width):
    for guard in GUARDS:
        check(irregular_reads, torch.randn(1, 4, 2, width), tolerance=0, guard=guard)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64, torch.bool])
def test_patterns_of_other_types(dtype):
    x = torch.randint(0, 2 if dtype is torch.bool else 100, (1, 4, 3, 75)).to(dtype)
    check(lambda x: (F.pad(x, (20, 3, 0, 0), "circular"), F.pixel_shuffle(x, 2)), x, tolerance=0, guard="overflow")


def test_the_interior_of_a_dynamic_row():
    example = (torch.randn(1, 4, 2, 80),)
    engine = tg.compile(irregular_reads, example, dynamic_shapes=({3: Dim.DYNAMIC},), strict=True, guard="overflow")
    for width in (10, 33, 150):
        x = torch.randn(1, 4, 2, width)
        assert_same(engine(x), irregular_reads(x), 0)


def test_a_pixel_shuffle_and_a_short_padded_row_need_no_gather(each_isa, monkeypatch):
    monkeypatch.delattr(Pointer, "gather")
    lanes = each_isa.isa.lanes
    check(lambda x: F.pixel_shuffle(x, 2), torch.randn(1, 4, 3, 32))
    check(lambda x: F.pad(x, (1, 2), "reflect"), torch.randn(1, 1, 2 * lanes - 4))


def test_constant_padding_of_several_axes_is_one_kernel():
    assert kernel_kinds(check(lambda x: F.pad(x, (1, 2, 3, 0, 1, 1), value=7), torch.randn(2, 3, 5, 20))) == ["loop"]


@pytest.mark.parametrize("channels_last", long_except([False, True], False))
def test_large_windows_and_shrinking(channels_last):
    def model(x):
        x = x.movedim(-1, 1) if channels_last else x
        return (
            *F.max_pool2d(x, (4, 11), (3, 2), 1, (2, 1), return_indices=True),
            F.avg_pool2d(x, (10, 3), 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.adaptive_max_pool2d(x, 1),
            F.interpolate(x, (9, 7), mode="bicubic", antialias=True),
        )

    x = torch.randn(2, 5, 23, 70)
    x[0, 1, 7, 30] = torch.nan
    check(model, x.movedim(1, -1).contiguous() if channels_last else x, guard="overflow")


def test_looked_up_neighbours_are_permuted_and_others_gathered(each_isa):
    steps = [torch.arange(32) * numerator // 4 for numerator in (0, 3, 8, 9)]
    strays = torch.arange(32).index_put((torch.tensor([3, 20]),), torch.tensor([40, 0]))
    indices = torch.cat([*steps, strays, 69 - torch.arange(32), torch.arange(38, 70), torch.arange(5)])
    for guard in GUARDS:
        check(lambda x, at: x[:, at] * x[:, 69 - at], torch.randn(2, 70), indices, tolerance=0, guard=guard)


@pytest.mark.parametrize("width", [1, 90])
def test_adaptive_pools_enlarge_an_axis_of_one_pixel(width):
    def model(x):
        return F.adaptive_avg_pool2d(x, (3, 1)), F.adaptive_max_pool2d(x, (2, 3))

    check(model, torch.randn(2, 3, 1, width))
