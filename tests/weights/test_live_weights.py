"""The `torch.compile` backend notices when the model's weights change."""

import torch
from support.helpers import assert_same
from torch import nn

import tensorglass as tg


def test_a_fused_optimizers_step_is_seen(dynamo):
    model, index = nn.Embedding(500, 8), torch.tensor([77])
    compiled, optimizer = dynamo(model), torch.optim.Adam(model.parameters(), lr=0.5, fused=True)
    before = compiled(index)
    with torch.enable_grad():
        model(index).sum().backward()
    optimizer.step()
    assert_same([compiled(index), model(index)], [before - 0.5] * 2)


def test_writes_that_move_no_version_counter(dynamo):
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).eval(), torch.randn(2, 64)
        compiled = dynamo(model)
        compiled(x)
        model[1].running_mean[5] = 9
        assert_same(compiled(x), model(x))
        model[0].weight[3, 3] = 9
        tg.refresh_weights()
        assert_same(compiled(x), model(x))


def test_new_data_at_an_old_address_is_seen(dynamo):
    model, x, memory = nn.Linear(64, 64), torch.randn(2, 64), torch.randn(64, 64).numpy()
    compiled = dynamo(model)
    for _ in range(2):
        memory[3, 3] += 1
        model.weight.data = torch.from_numpy(memory)
        assert_same(compiled(x), model(x))
