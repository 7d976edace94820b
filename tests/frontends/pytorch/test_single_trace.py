"""Under `torch.compile`, a plain graph is traced once, and any other is left to AOTAutograd."""

import pytest
import torch
from support.helpers import assert_same
from torch import nn
from torch._dynamo.utils import counters

from tensorglass.frontends.pytorch import dynamo as frontend
from tensorglass.runtime.pytorch.tensors import TorchTensors

STRICT = {"strict": True}


@pytest.fixture
def aot_traces(monkeypatch):
    """Has an item for each graph that went to AOTAutograd."""
    log = []
    trace = frontend._through_aot_autograd
    monkeypatch.setattr(frontend, "_through_aot_autograd", lambda *args: log.append(1) or trace(*args))
    return log


def unobserved_write(x):
    y = x.exp()
    y += torch.tensor([1.0, 2.0, 3.0])
    return y.relu_().max(1)[0]


def write_through_a_view(x):
    y = x.exp()
    y[0].mul_(2)
    return y


def transposed_in_place(x):
    y = x + 1
    y.t_()
    return y * 2


@pytest.mark.parametrize(
    ("function", "is_plain"),
    [
        (unobserved_write, True),
        (write_through_a_view, False),
        (transposed_in_place, False),
        (lambda x: x.add_(1) * 2, False),
        (lambda x: (x[0], x + 1), False),
    ],
)
def test_only_a_plain_graph_is_traced_once(dynamo, aot_traces, function, is_plain):
    x = torch.randn(2, 3)
    given = x.clone()
    assert_same([dynamo(function, options=STRICT)(given), given], [function(x), x])
    assert len(aot_traces) == (0 if is_plain else 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_norm_that_trains_updates_its_statistics(dynamo, mode):
    models, x = [nn.BatchNorm1d(3), nn.BatchNorm1d(3)], torch.randn(4, 3)
    with mode():
        dynamo(lambda m, x: nn.functional.batch_norm(x, m.running_mean, m.running_var, training=True))(models[0], x)
        models[1](x)
    assert_same(models[0].running_mean, models[1].running_mean)


def test_sizes_and_settings_need_no_second_trace(dynamo, aot_traces):
    norm = nn.LayerNorm(3, eps=0.5)

    def function(x):
        return norm(x).reshape(len(x) * 3) * len(x) ** -0.5, len(x) + 1

    compiled = dynamo(function, dynamic=True, options=STRICT)
    for x in (torch.randn(4, 3), torch.randn(7, 3)):
        assert_same(compiled(x), function(x))
    assert not aot_traces


def test_a_float_that_the_graph_computes_with_stays_an_argument(dynamo):
    compiled, x = dynamo(lambda x, gain: x * gain, dynamic=True), torch.randn(4)
    compiled(x, 0.5)
    graphs = counters["stats"]["unique_graphs"]
    assert_same(compiled(x, 2.5), x * 2.5)
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_dynamic_axis_stays_dynamic_after_a_graph_break(dynamo):
    def function(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    compiled, x = dynamo(function), torch.randn(4)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x)
    graphs = counters["stats"]["unique_graphs"]
    assert_same(compiled(torch.ones(7)), torch.full((7,), 4.0))
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_channels_last_argument_is_not_copied(dynamo, monkeypatch, dynamic):
    conform = TorchTensors.conform

    def conform_without_a_copy(tensors, x, dtype):
        assert x.is_contiguous()
        return conform(tensors, x, dtype)

    monkeypatch.setattr(TorchTensors, "conform", conform_without_a_copy)
    model = nn.Conv2d(4, 6, 3)
    compiled = dynamo(model, dynamic=dynamic, options=STRICT)
    for size in (5, 7) if dynamic else (5, 5):
        x = torch.randn(2, 4, size, 9).to(memory_format=torch.channels_last)
        assert_same(compiled(x), model(x))
        assert compiled(x).stride() == model(x).stride()
