"""Integer division by way of floats, and the conversions of the 16-bit floats, which must all be exact."""

import pytest
import torch
from support.helpers import long_except

import tensorglass as tg

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def divisions(x, y):
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 7, x % y[-1]


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", long_except(INTEGERS, torch.int32, torch.int64), ids=str)
def test_integer_division_is_exact(dtype):
    info = torch.iinfo(dtype)
    near_powers = [sign * 2**n + step for n in range(64) for sign in (1, -1) for step in (-1, 0, 1)]
    values = torch.tensor([n for n in (*near_powers, 7, 10, 49, 10**9, 3**33) if info.min <= n <= info.max])
    x, y = torch.cartesian_prod(values, values[values != 0]).to(dtype).T.contiguous()
    got = tg.compile(divisions, (x, y), strict=True)(x, y)
    # Eager traps when it divides the lowest integer by -1. That quotient wraps around, to the one for 1.
    overflows = (x == info.min) & (y == -1) & dtype.is_signed
    torch.testing.assert_close(got, divisions(x, y.masked_fill(overflows, 1)), rtol=0, atol=0)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_and_every_tie_rounds_as_in_eager(dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = ((halves.double() + halves.roll(1).double()) / 2).float()
    wide = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([65520, 3.4e38, 1e-45])])

    def model(halves, wide):
        return wide.to(dtype), -halves, halves.abs(), halves * halves.flip(0), halves.floor()

    for got, want in zip(
        tg.compile(model, (halves, wide), strict=True)(halves, wide), model(halves, wide), strict=True
    ):
        is_number = ~want.isnan()
        assert torch.equal(got.isnan(), want.isnan())
        assert torch.equal(got[is_number].view(torch.int16), want[is_number].view(torch.int16))
