"""The kernels that fusion makes of a model, as its report shows them."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import check, kernel_kinds
from torch import nn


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
