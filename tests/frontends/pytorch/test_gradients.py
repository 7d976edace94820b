"""Models that take derivatives for themselves, in a call that needs none."""

import pytest
import torch
from support.helpers import assert_same
from torch import nn
from torch.autograd import forward_ad

import tensorglass as tg

pytestmark = pytest.mark.filterwarnings("ignore::tensorglass.TensorglassWarning")


def by_grad(energy, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(energy(x).sum() + x.square().sum(), x)[0]


def by_backward(energy, x):
    with torch.set_grad_enabled(True):
        x = x.clone().requires_grad_()
        (energy(x).sum() + x.square().sum()).backward()
    return x.grad


def by_transform(energy, x):
    return torch.func.grad(lambda v: energy(v).sum() + v.square().sum())(x)


def by_tangent(energy, x):
    return torch.func.jvp(lambda v: energy(v) + v, (x,), (torch.ones_like(x),))[1]


def by_dual(energy, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        return forward_ad.unpack_dual(energy(dual) + dual).tangent


WAYS = [by_grad, by_backward, by_transform, by_tangent, by_dual]


class Forces(nn.Module):
    def __init__(self, differentiate):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.differentiate = differentiate

    def forward(self, x):
        return self.differentiate(self.energy, x)


@pytest.mark.parametrize("way", WAYS)
def test_the_backend_gives_eagers_derivatives(dynamo, way):
    model = Forces(way)
    x = torch.randn(3, 4)
    assert_same(dynamo(model)(x), model(x))


@pytest.mark.parametrize("way", WAYS)
def test_an_engine_gives_eagers_derivatives_or_is_refused(way):
    model = Forces(way)
    x = torch.randn(3, 4)
    try:
        engine = tg.compile(model, (x,))
    except tg.CaptureError as error:
        assert "torch.compile" in str(error)
    else:
        assert_same(engine(x + 1), model(x + 1))


def test_a_result_made_under_enable_grad_reaches_the_weights(dynamo):
    layer = nn.Linear(4, 2)
    x = torch.randn(3, 4)

    @torch.enable_grad()
    def loss(x):
        return layer(x).square().sum() + layer.weight.sum()

    assert_same(torch.autograd.grad(dynamo(loss)(x), layer.weight), torch.autograd.grad(loss(x), layer.weight))
