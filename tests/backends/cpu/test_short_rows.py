"""Loop kernels with two to four columns, which are vectorized down their rows."""

import pytest
import torch
from support.helpers import assert_same, check, long_except
from torch.export import Dim

import tensorglass as tg
from tensorglass.backends.cpu.builder import Pointer
from tensorglass.backends.cpu.kernels import loops, short_rows

ROWS = short_rows.MIN_ROWS + 13


@pytest.fixture
def interleaved(monkeypatch, empty_cache):
    """The column counts of the kernels that are emitted with short rows. None of them may gather."""
    counts = []

    def emit(terms, kernel, *rows):
        counts.append(kernel.column.extent)
        with monkeypatch.context() as patch:
            patch.delattr(Pointer, "gather")
            return short_rows.emit_short_rows(terms, kernel, *rows)

    monkeypatch.setattr(loops, "emit_short_rows", emit)
    return counts


def rearrangements(pixels, planes):
    return torch.stack((planes[0], planes[2]), -1), pixels.flip(-1), torch.cat((pixels, planes[1, :, None]), -1)


@pytest.mark.parametrize(
    "dtype", long_except([torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64], torch.uint8)
)
def test_pixels_are_rearranged(each_isa, interleaved, dtype):
    pixels, planes = (torch.randint(0, 3, shape).to(dtype) for shape in ((ROWS, 3), (3, ROWS)))
    check(rearrangements, pixels, planes, tolerance=0, guard="overflow")
    assert sorted(interleaved) == [2, 3, 4]


def test_an_update_in_place_reads_a_whole_pixel_first(interleaved):
    check(lambda x, scale: x.mul_(scale).add_(1), torch.randn(ROWS, 3), torch.randn(3))
    check(lambda x: x.copy_(x.flip(-1)), torch.randn(ROWS, 3), tolerance=0)
    assert interleaved


def test_any_number_of_dynamic_rows(interleaved):
    def model(x):
        return torch.stack((x.cos(), x.sin(), torch.ones_like(x)), -1)

    engine = tg.compile(model, (torch.randn(ROWS),), dynamic_shapes=({0: Dim.DYNAMIC},), strict=True, guard="overflow")
    assert interleaved == [3]
    for rows in (2, 16, 35, 3 * ROWS):
        x = torch.randn(rows)
        assert_same(engine(x), model(x))
