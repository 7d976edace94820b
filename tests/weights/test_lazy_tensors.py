"""A lazy tensor behaves as the float32 tensor that it stands for."""

import copy

import pytest
import torch

from tensorglass.weights import lazy
from tensorglass.weights.lazy import LazyTensor, sampling_columns


def fused(wrap):
    """Three experts' gates and ups, fused as Transformers does it."""
    torch.manual_seed(0)
    halves = [torch.stack([wrap(torch.randn(4, 6).bfloat16()) for _ in range(3)]) for _ in range(2)]
    return torch.cat(halves, 1)


VIEWS = {
    "select": lambda x: x[-1, :, 2],
    "slice": lambda x: x[1:, -6:5, :4],
    "empty slice": lambda x: x[:, 5:2],
    "transposes": lambda x: x.permute(2, 0, 1).mT.contiguous()[1].t()[3:],
    "split": lambda x: x.split([3, 5], 1)[1].chunk(2, -1)[1].unbind(0)[2],
    "stack again": lambda x: torch.stack([x, x.clone()], -2)[:, 3:6, 1],
}
COPIES = {
    "step": lambda x: x[:, ::3],
    "reshape": lambda x: x.mT.reshape(9, 16),
    "lookup": lambda x: x[0, :4][torch.tensor([3, 0])] + x[torch.tensor([1]), 0],
    "arithmetic": lambda x: x.double().exp().sum(1),
    "linear": lambda x: torch.nn.functional.linear(torch.ones(1, 2, 6), x[1], torch.arange(8.0)),
    "scaled": lambda x: torch.addmm(torch.ones(6), torch.ones(2, 8), x[2], beta=2, alpha=3),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", VIEWS | COPIES)
def test_an_operator_gives_what_it_gives_for_the_float32_tensor(name, mode, monkeypatch):
    monkeypatch.setattr(lazy, "SLAB_ELEMENTS", 18)
    function = (VIEWS | COPIES)[name]
    x = fused(LazyTensor)
    with mode():
        result = function(x)
    assert isinstance(result, LazyTensor) or name in COPIES
    torch.testing.assert_close(result + 0, function(fused(torch.Tensor.float)))


def test_a_write_reaches_the_base_and_spares_what_is_stored():
    stored = torch.ones(2, 3)
    weight = torch.nn.Parameter(LazyTensor(stored))
    before = copy.deepcopy(weight)
    weight.data[1].mul_(2)
    after = weight.clone()
    weight.add_(1)
    assert weight.tolist() == [[2] * 3, [3] * 3] and after.tolist() == [[1] * 3, [2] * 3]
    assert (stored == 1).all() and (before == 1).all()
    weight.data = torch.zeros(1, 2)
    assert weight.shape == (1, 2) and weight.tolist() == [[0, 0]]


def test_sampling_reads_only_the_first_columns(monkeypatch):
    monkeypatch.setattr(lazy, "SLAB_ELEMENTS", 8)
    weight = LazyTensor(torch.arange(20.0).view(5, 4))
    with sampling_columns():
        assert (torch.ones(1, 4) @ weight.T).tolist() == [[6, 22, 6, 22, 6]]
    assert (torch.ones(1, 4) @ weight.T).tolist() == [[6, 22, 38, 54, 70]]
