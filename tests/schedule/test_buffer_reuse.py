"""Steps are ordered for a low peak, and overwrite only what nothing reads later."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same, check, kernel_kinds
from support.plan_checker import check_engine
from torch import nn


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4096, 16))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.rows.index_copy_(0, self.count, x)
        self.count += 1
        return self.rows.sum(0)


def test_state_lasts_between_calls_and_is_updated_in_place():
    model = Cache()
    engine = check(model, torch.randn(1, 16))
    for x in torch.randn(3, 1, 16):
        assert_same(engine(x), model(x))
    assert engine.report.arena_bytes < model.rows.nbytes / 10


@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: x.mul_(2) + y,
        lambda x, y: (x.T + 1, x.add_(y), x.T + 1),
        lambda x, y: x.copy_(x.T.clone()) * 1,
        lambda x, y: x.sub_(x.mean(-1, keepdim=True)) * 1,
        lambda x, y: [old := x.clone(), x.copy_(y), y.copy_(old)][0],
        lambda x, y: x[1:].copy_(x[:-1].clone()) + y[0].zero_(),
    ],
)
def test_writing_in_place_never_spoils_a_value_that_is_still_needed(model):
    check(model, torch.randn(37, 37), torch.randn(37, 37))


def test_independent_steps_are_ordered_for_a_low_peak():
    def model(x):
        wide = [(x + n).cumsum(1) for n in range(8)]
        return sum(y.cumsum(0)[-1].cumsum(0) for y in wide)

    x = torch.rand(100, 100) / 1000
    assert check(model, x, tolerance=1e-4).arena_bytes() < 2.2 * x.nbytes


def test_norms_softmax_and_residuals_run_in_place():
    layers = [nn.Linear(64, 64) for _ in range(2)]

    def model(x):
        y = layers[0](x).softmax(-1)
        return F.layer_norm(layers[1](x) + y, (64,)) @ layers[0].weight[:, :3]

    x = torch.randn(500, 64)
    assert check(model, x, tolerance=1e-4).arena_bytes() < 1.1 * x.nbytes


def test_softmax_in_place_keeps_an_operand_that_it_still_needs():
    check(lambda x: ((y := x @ x).softmax(-1) * y).cumsum(0), torch.randn(37, 37) / 3)


def test_convolutions_write_straight_into_a_concatenation():
    branches = [nn.Conv2d(16, n, k, padding=k // 2) for n, k in ((5, 1), (40, 3), (19, 5))]

    def model(x):
        return torch.cat([branch(x).relu() for branch in branches], 1)

    engine = check(model, torch.randn(1, 16, 40, 40).contiguous(), threads=1)
    pixels = torch.randn(1, 9, 9, 16)
    joined = check(lambda x: model(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).cumsum(-1), pixels, tolerance=1e-4)
    assert sorted(kernel_kinds(joined)) == ["convolution", "convolution", "matmul", "scan"]
    planes = check(lambda x: model(x).cumsum(-1), torch.randn(1, 16, 9, 9), tolerance=1e-4)
    assert kernel_kinds(planes) == [*["planarconvolution"] * 3, "scan"]
    check_engine(engine)


def test_a_fold_inside_a_fold_is_not_overwritten_under_it():
    def model(x, m, w, v):
        h = x @ m
        s = (h[:, None, :] * w).sum(-1)
        return (h + (s[:, None, :] * v).sum(-1)) @ m

    check(
        model, torch.randn(5, 100), torch.randn(100, 100) / 10, torch.randn(3, 100), torch.randn(100, 3), tolerance=1e-3
    )
