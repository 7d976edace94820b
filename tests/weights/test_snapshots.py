"""An engine keeps its own copy of the weights."""

import torch
from support.helpers import assert_same, check
from torch import nn

import tensorglass as tg
from tensorglass.runtime.tensors import NUMPY


def test_an_engine_is_a_snapshot():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(2, 4)
    engine, before = tg.compile(model, (x,)), model(x)
    for weight in model.parameters():
        weight.normal_()
    assert_same(engine(x), before)


def test_weights_are_packed_from_where_they_lie_however_they_are_aligned(monkeypatch):
    model = nn.Sequential(nn.Conv2d(8, 20, 3), nn.BatchNorm2d(20), nn.Flatten(), nn.Linear(80, 7)).eval()
    for weight in model.parameters():
        unaligned = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=weight.dtype, offset=1)
        weight.data = unaligned.view_as(weight).copy_(weight.detach())
    addresses = []
    monkeypatch.setattr(NUMPY, "address", lambda x: addresses.append(x.ctypes.data) or x.ctypes.data)
    check(model, torch.randn(2, 8, 4, 4), tolerance=1e-4)
    assert {weight.data_ptr() for weight in model.parameters()} <= set(addresses)


def test_a_tied_weight_is_stored_once_and_read_packed():
    model = nn.Sequential(nn.Embedding(1001, 64), nn.Linear(64, 1001, bias=False))
    model[1].weight = model[0].weight
    engine = check(model, torch.tensor([[0, 1000, 47, 48]]), tolerance=1e-4)
    assert engine.report.weight_bytes < 1.1 * model[0].weight.nbytes
