"""The graphs that `torch.compile` makes of one module share its packed weights."""

import gc
import weakref

import pytest
import torch
import transformers
from support.helpers import assert_same
from torch import nn

from tensorglass.api import torch_compile
from tensorglass.system.pages import Pages
from tensorglass.weights import sources


@pytest.fixture
def instances(monkeypatch):
    """Weak references to the instances that the backend makes, in order."""
    made = []
    make = torch_compile.instance_beside

    def record(*arguments):
        instance = make(*arguments)
        made.append(weakref.ref(instance))
        return instance

    monkeypatch.setattr(torch_compile, "instance_beside", record)
    return made


def held_bytes(instances):
    """Add up the distinct buffers of weights that the living instances hold."""
    living = [instance for reference in instances if (instance := reference())]
    return sum({x.ctypes.data: x.size for instance in living for x in instance.buffers.values()}.values())


def weight_bytes(model):
    return sum(x.nbytes for x in model.parameters())


def network():
    return nn.Sequential(nn.Linear(64, 192), nn.ReLU(), nn.Linear(192, 48)).eval()


@pytest.mark.long
def test_later_graphs_of_a_bert_add_under_a_tenth_of_its_weights(dynamo, instances):
    config = transformers.BertConfig(
        vocab_size=500, hidden_size=96, num_hidden_layers=1, num_attention_heads=2, intermediate_size=384
    )
    model = transformers.BertModel(config).eval()
    compiled = dynamo(model, options={"strict": True})
    held = []
    for shape in (1, 16), (1, 9), (3, 20):
        tokens = torch.randint(500, shape)
        assert_same(compiled(tokens)[0], model(tokens)[0])
        held.append(held_bytes(instances))
    assert len(instances) == 3
    assert held[-1] - held[0] <= 0.1 * weight_bytes(model) < held[0]


def test_graphs_share_weights_and_each_follows_a_change(dynamo, instances):
    model = network()
    compiled = dynamo(model, dynamic=False)
    examples = [torch.randn(rows, 64) for rows in (2, 5)]
    for change in (lambda: model[0].weight[3, 3].add_(1), lambda: model[2].weight.data.mul_(2), None):
        for x in examples * 2:
            assert_same(compiled(x), model(x))
            assert held_bytes(instances) <= 1.1 * weight_bytes(model)
        if change:
            change()
    assert len(instances) == 6


def test_a_duplicate_is_freed_while_later_weights_are_packed(dynamo, empty_cache, monkeypatch):
    monkeypatch.setattr(sources, "MAX_PART_ELEMENTS", 4096)
    monkeypatch.setattr("tensorglass.runtime.native.weights.MAX_PART_ELEMENTS", 4096)
    model = network()
    compiled = dynamo(model, dynamic=False)
    compiled(torch.randn(2, 64))
    in_use = []
    discard = Pages.discard

    def count_and_discard(block, start, size):
        in_use.append(4 * int((block.bytes.view("float32") != 0).sum()))
        discard(block, start, size)

    monkeypatch.setattr(Pages, "discard", count_and_discard)
    x = torch.randn(5, 64)
    assert_same(compiled(x), model(x))
    assert 0 < max(in_use) < 0.75 * weight_bytes(model)


def test_equal_modules_share_nothing_so_that_each_can_be_freed(dynamo, instances):
    models = [network(), network()]
    models[1].load_state_dict(models[0].state_dict())
    call = dynamo(lambda model, x: model(x))
    x = torch.randn(2, 64)
    assert_same(call(models[0], x), call(models[1], x))
    both = held_bytes(instances)
    del models[1]
    gc.collect()
    assert held_bytes(instances) == both // 2
