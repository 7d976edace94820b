"""What the passes and fusion make of a model, as its report shows it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, kernel_kinds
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


def handwritten_norm(x, gain):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * gain


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (lambda x, v: ((x * 2 + v).tanh() - x.abs()).T.sigmoid(), ["loop"]),
        (handwritten_norm, ["loop"]),
        (lambda x, v: (x * 0.3 + v).softmax(-1), ["loop"]),
        (lambda x, v: F.layer_norm(x + x.sin(), (20,), v, v), ["loop"]),
        (lambda x, v: (x.exp() * v).sum(0).sqrt(), ["loop"]),
        (lambda x, v: x * v + torch.cat([-x[:, 10:], x[:, :10]], -1) * v, ["loop"]),
        (lambda x, v: F.gelu(x @ x.T + v) + x, ["matmul"]),
        (lambda x, v: (y := x @ x) * (0.8 * (y + 0.04 * y**3)).tanh(), ["matmul"]),
        (lambda x, v: F.silu(x @ x) * (x @ x.T), ["matmul", "matmul"]),
        (lambda x, v: F.layer_norm(x @ x + x, (20,)), ["matmul", "loop"]),
        (lambda x, v: x + v.exp(), ["loop", "loop"]),  # Fusing would compute each power twenty times.
    ],
)
def test_fusion(model, kinds):
    assert kernel_kinds(check(model, torch.randn(20, 20), torch.rand(20), tolerance=1e-4)) == kinds


def test_a_very_long_chain_is_cut_into_kernels():
    def chain(x):
        for n in range(400):
            x = x * 0.99 + n
        return x

    assert 1 < len(check(chain, torch.randn(7)).report.kernels) < 20


def test_equal_layers_share_their_code():
    engine = check(
        nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(6))), torch.randn(4, 32)
    )
    kernels = engine.report.kernels
    assert (len(kernels), len({kernel.name for kernel in kernels})) == (12, 2)


def test_a_tied_weight_is_stored_once_and_read_packed():
    model = nn.Sequential(nn.Embedding(1001, 64), nn.Linear(64, 1001, bias=False))
    model[1].weight = model[0].weight
    engine = check(model, torch.tensor([[0, 1000, 47, 48]]), tolerance=1e-4)
    assert engine.report.weight_bytes < 1.1 * model[0].weight.nbytes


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
