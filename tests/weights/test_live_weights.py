"""The `torch.compile` backend notices when the model's weights change."""

import pytest
import torch
from support.helpers import assert_same
from torch import nn

import tensorglass as tg
from tensorglass.system.watched_words import WordList, read_word
from tensorglass.weights import live
from tensorglass.weights.tensor_words import tensor_words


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


@pytest.mark.parametrize("knows_the_layout", [True, False])
def test_changes_are_seen_whether_or_not_the_tensors_memory_is_watched(dynamo, monkeypatch, knows_the_layout):
    if not knows_the_layout:
        monkeypatch.setattr(live, "tensor_words", lambda: None)
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    compiled = dynamo(model)
    compiled(x)
    model.bias.requires_grad_(False)
    compiled(x)
    model.weight[3, 3] += 1
    assert_same(compiled(x), model(x))
    model.weight.data = model.weight.data.t()
    assert_same(compiled(x), model(x))


def test_the_words_of_a_views_base_outlive_it_and_show_its_end():
    if (layout := tensor_words()) is None:
        pytest.skip("this PyTorch lays its tensors out in another way")
    base, words = torch.zeros(8, requires_grad=True), WordList()
    impl = base._cdata
    assert layout.watch_metadata(base[:4], words)
    in_base = {address: value for address, value in words.values.items() if impl <= address < impl + 64}
    del base
    (owner,) = words.owners
    assert owner.expired()
    assert in_base and all(read_word(address) != value for address, value in in_base.items())


@pytest.mark.filterwarnings("ignore:This call runs in PyTorch")
def test_a_weight_that_is_pruned_in_place_is_seen(dynamo):
    model, x = nn.Linear(8, 8, bias=False), torch.randn(2, 8)
    compiled = dynamo(model)
    compiled(x)
    model.weight.data = model.weight.data[:3]
    assert_same(compiled(x), model(x))
