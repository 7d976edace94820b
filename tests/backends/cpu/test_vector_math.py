"""Holds each function to the error bound in its docstring, against float64."""

import numpy as np
import pytest
import torch

import tensorglass as tg

BOUNDS_IN_ULP = {"exp": 2, "log": 2, "tanh": 2, "erf": 8, "sin": 2, "cos": 2}


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("name", BOUNDS_IN_ULP)
def test_error_bound(name):
    every_4099th = torch.arange(-(2**31), 2**31, 4099).to(torch.int32).view(torch.float32)
    edges = torch.tensor([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 88.72, 88.73, -103.9, -87.4])
    quarter_turns = (torch.arange(200_000, dtype=torch.float64) * np.pi / 2).float()
    x = torch.cat([every_4099th, quarter_turns, torch.linspace(-6, 6, 500_001), edges])
    function = getattr(torch, name)
    got, truth = tg.compile(function, (x,), strict=True)(x), function(x.double())
    finite = truth.float().isfinite()
    torch.testing.assert_close(got[~finite], truth.float()[~finite], equal_nan=True)
    ulp = torch.from_numpy(np.spacing(truth.float().abs()[finite].numpy()))
    assert ((got - truth).abs()[finite] / ulp).max() <= BOUNDS_IN_ULP[name]
    assert torch.equal(got[finite].signbit(), truth[finite].signbit())


@pytest.mark.usefixtures("each_isa")
def test_sigmoid_is_accurate_until_it_is_subnormal():
    x = torch.cat([torch.linspace(-120, 120, 400_001), torch.tensor([-np.inf, np.inf, np.nan])])
    got = tg.compile(torch.sigmoid, (x,), strict=True)(x)
    torch.testing.assert_close(got.double(), x.double().sigmoid(), rtol=3e-7, atol=2.0**-127, equal_nan=True)
    assert got[-3:-1].tolist() == [0, 1]


@pytest.mark.usefixtures("each_isa")
def test_gelu_is_accurate_in_its_tail():
    x = torch.cat([torch.linspace(-8, 8, 400_001), torch.tensor([-1e30, 1e30, np.nan])])
    got = tg.compile(torch.nn.functional.gelu, (x,), strict=True)(x).double()
    truth = x * torch.special.erfc(-x.double() / 2**0.5) / 2
    assert got[-1].isnan() and got[-3] == 0
    assert ((got - truth).abs() <= 2e-7 * x.abs())[:-1].all()
    assert ((got - truth).abs() <= 1e-4 * truth.abs())[x >= -6].all()
