"""What the passes and fusion make of a model, as its report shows it."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import check, kernel_kinds
from torch import nn


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(40, 32), nn.Linear(40, 32, bias=False), nn.Linear(40, 32)

    def forward(self, x):
        return F.scaled_dot_product_attention(
            *(f(x).view(2, 9, 4, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        )


def test_q_k_and_v_become_one_matmul_that_keeps_all_three_sources():
    engine = check(Projections(), torch.randn(2, 9, 40))
    assert kernel_kinds(engine)[:2] == ["matmul", "attention"]
    assert engine.report.kernels[0].modules == ("q", "k", "v")


@pytest.mark.parametrize(("least", "is_dropped"), [(0, True), (3, False), (9, False)])
def test_a_mask_that_hides_nothing_is_dropped(least, is_dropped):
    def model(x):
        return F.scaled_dot_product_attention(x, x, x, (torch.arange(9) >= least).expand(2, 1, 9, 9))

    x = torch.randn(2, 4, 9, 8)
    unmasked = check(lambda x: F.scaled_dot_product_attention(x, x, x), x)
    symbols = [[kernel.name for kernel in engine.report.kernels] for engine in (check(model, x), unmasked)]
    assert (symbols[0] == symbols[1]) is is_dropped


def test_work_on_weights_alone_is_folded():
    weight = torch.randn(24, 24)
    engine = check(
        lambda x: x @ (weight / weight.norm(dim=0)).tril() + torch.arange(24).cumsum(0).cos(), torch.randn(5, 24)
    )
    assert kernel_kinds(engine) == ["matmul"]


def test_a_constant_far_larger_than_the_weights_is_not_kept():
    engine = check(lambda x: x + (torch.arange(2048)[:, None] * torch.arange(2048)).float(), torch.randn(1))
    assert engine.report.weight_bytes < 2**20


def test_equal_work_is_done_once_and_unused_work_never():
    def model(x, w):
        torch.sort(x @ w.T)
        return (x @ w).relu() + (x @ w).relu()

    assert kernel_kinds(check(model, torch.randn(6, 6), torch.randn(6, 6))) == ["matmul"]
