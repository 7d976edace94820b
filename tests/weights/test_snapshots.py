"""An engine keeps its own copy of the weights."""

import torch
from support.helpers import assert_same, check
from torch import nn

import tensorglass as tg


def test_an_engine_is_a_snapshot():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(2, 4)
    engine, before = tg.compile(model, (x,)), model(x)
    for weight in model.parameters():
        weight.normal_()
    assert_same(engine(x), before)


def test_a_tied_weight_is_stored_once_and_read_packed():
    model = nn.Sequential(nn.Embedding(1001, 64), nn.Linear(64, 1001, bias=False))
    model[1].weight = model[0].weight
    engine = check(model, torch.tensor([[0, 1000, 47, 48]]), tolerance=1e-4)
    assert engine.report.weight_bytes < 1.1 * model[0].weight.nbytes
