"""Pooling, padding, resizing and grid sampling."""

import itertools
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.helpers import LONG, assert_same, check, with_specials

import tensorglass as tg


def runs_in_eager(model, *args):
    try:
        model(*args)
    except (RuntimeError, ValueError):
        return False
    return True


@settings(max_examples=400 if LONG else 20)
@given(st.data())
def test_any_pool(data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, ceil, padded = data.draw(st.tuples(st.integers(1, 3), st.booleans(), st.booleans()))
    sizes, strides, dilations, counts = each(1, 4), each(1, 3), each(1, 2), each(1, 7)
    padding = [min(p, size // 2) for p, size in zip(each(0, 2), sizes, strict=True)]

    def pools(x):
        return (
            getattr(F, f"max_pool{rank}d")(x, sizes, strides, padding, 1, ceil),
            getattr(F, f"max_pool{rank}d")(x, sizes, strides, padding, dilations, ceil, return_indices=True),
            getattr(F, f"avg_pool{rank}d")(x, sizes, strides, padding, ceil, padded),
            getattr(F, f"adaptive_max_pool{rank}d")(x, counts, return_indices=True),
            getattr(F, f"adaptive_avg_pool{rank}d")(x, counts),
        )

    x = with_specials(torch.randint(-9, -5, (2, 3, *each(4, 9))).float(), nan, nan, -inf)
    assume(runs_in_eager(pools, x))
    check(pools, x)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_that_adds_and_crops(route, mode):
    def pad(x):
        amounts = ((2, 3), (3, -1, -2, 1), (1, 0, 2, 2, 0, 1))
        return [F.pad(y, amount, mode) for y, amount in zip((x[0], x, x), amounts, strict=True)]

    x = torch.randn(2, 3, 6, 19)
    assert_same(route(pad, x)(x), pad(x), 0)


@settings(max_examples=1500 if LONG else 40)
@given(st.data())
def test_any_resizing(data):
    mode = data.draw(st.sampled_from(["nearest", "nearest-exact", "linear", "bicubic", "area"]))
    rank = 2 if mode == "bicubic" else data.draw(st.integers(1, 3))
    sides = st.tuples(*[st.integers(1, 12 if rank == 3 else 120)] * rank)
    scales = st.tuples(*[st.sampled_from([0.3, 0.5, 0.77, 1.0, 1.01, 1.15, 1.7, 2.0, 2.02, 3.0])] * rank)
    options = data.draw(st.fixed_dictionaries({"size": sides}) | st.fixed_dictionaries({"scale_factor": scales}))
    if mode in ("linear", "bicubic"):
        options |= {"align_corners": data.draw(st.booleans()), "antialias": rank == 2 and data.draw(st.booleans())}
        mode = mode if mode == "bicubic" else ("linear", "bilinear", "trilinear")[rank - 1]
    dtype = data.draw(st.sampled_from([torch.float32, torch.float32, torch.float64]))
    x, last = torch.randn(1, 5, *data.draw(sides), dtype=dtype), data.draw(st.booleans())

    def resize(x):
        return F.interpolate(x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x, mode=mode, **options)

    assume(runs_in_eager(resize, x))
    # Antialiasing to a single column, eager gives every row the first row's weights, unlike to a single row.
    assume(not options.get("antialias") or resize(x).shape[-1] > 1)
    check(resize, x, tolerance=0 if "nearest" in mode else 1e-4)


def test_nearest_resizing_picks_eagers_pixels_through_the_backend(dynamo):
    def resize(x):
        return F.interpolate(x, scale_factor=(1.15, 1.7)), F.interpolate(x, (4, 110), mode="nearest-exact")

    x = torch.randn(1, 2, 6, 37)
    assert_same(dynamo(resize, options={"strict": True})(x), resize(x), 0)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("rank", "mode"), [*itertools.product((2, 3), ("bilinear", "nearest")), (2, "bicubic")])
def test_grid_sampling(rank, mode, padding):
    def sample(x, grid):
        return [F.grid_sample(x, grid, mode, padding, corners) for corners in (False, True)]

    check(sample, torch.randn(2, 3, *(4, 5, 7)[:rank]), torch.randn(2, *(6, 19, 2)[:rank], rank) * 1.5, tolerance=1e-4)


def test_a_grid_of_nonsense_reads_nothing_outside_the_image():
    x, grid = torch.ones(1, 2, 4, 4), torch.tensor([nan, inf, -inf, 1e30, 0, 0]).view(1, 1, 3, 2)
    engine = tg.compile(lambda *a: F.grid_sample(*a, align_corners=True), (x, grid), strict=True)
    assert_same(engine(x, grid), F.grid_sample(x, grid, align_corners=True))
