"""`torch.compile(model, backend="tensorglass")`."""

import logging

import pytest
import torch
from support.helpers import assert_same, run_python
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import tensorglass as tg
from tensorglass.api import torch_compile as backend
from tensorglass.engine import compiled

STRICT = {"strict": True}


def network():
    return nn.Sequential(nn.Linear(12, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 5)).eval()


@pytest.fixture
def calls(monkeypatch):
    """The names of the compilations and preparations of weights, as they happen."""
    log = []
    for module, name in (backend, "compile_without_weights"), (compiled, "prepare_weights"):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, name=name, function=function: log.append(name) or function(*a))
    return log


def test_the_entry_point_needs_no_import():
    code = """
        import sys, torch
        compiled = torch.compile(lambda x: x.relu() + 1, backend="tensorglass")
        print(compiled(-torch.ones(2)), "tensorglass" in sys.modules)
    """
    assert run_python(code) == "tensor([1., 1.]) True\n"


def test_nested_arguments_and_graph_breaks(dynamo, calls):
    def model(batch, *, gain):
        y = batch["x"].T * gain
        return {"y": y.T.view(-1) if y.sum() > 0 else -y, "rest": [None, 3]}

    x = torch.rand(3, 4)
    compiled = dynamo(model, options=STRICT)
    for gain in (torch.tensor(2.0), torch.tensor(-2.0)):
        assert_same(compiled({"x": x}, gain=gain), model({"x": x}, gain=gain))
    assert calls.count("compile_without_weights") == 3


def write_through_data(model):
    model[3].weight.data.add_(torch.randn(5, 1) @ torch.randn(1, 40))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(network().state_dict()),
        lambda model: model.load_state_dict(network().state_dict(), assign=True),
        lambda model: model[0].weight[3, 3].add_(1),
        lambda model: setattr(model[0].weight, "data", torch.randn(40, 12)),
        write_through_data,
    ],
)
def test_changed_weights_are_prepared_again_with_no_new_code(dynamo, calls, change):
    model, x = network(), torch.randn(3, 12)
    compiled = dynamo(model, options=STRICT)
    for _ in range(2):
        assert_same([compiled(x), compiled(x)], [model(x)] * 2)
        change(model)
    assert calls == ["compile_without_weights", "prepare_weights", "prepare_weights"]


def test_modules_that_share_a_graph_keep_their_own_weights(dynamo, calls):
    models, x = [network(), network()], torch.randn(3, 12)
    call = dynamo(lambda model, x: model(x))
    for model in models * 3:
        assert_same(call(model, x), model(x))
    assert calls == ["compile_without_weights", "prepare_weights", "prepare_weights"]


def test_dynamic_sizes_compile_once(dynamo, calls):
    model = network()
    compiled = dynamo(model, dynamic=True, options=STRICT)
    with torch.inference_mode():
        for x in (torch.randn(2, 7, 12), torch.randn(3, 33, 12), torch.randn(9, 2, 12)):
            assert_same(compiled(x), model(x))
    assert calls.count("compile_without_weights") == 1


def test_a_call_that_needs_gradients_runs_in_pytorch_with_one_warning(dynamo, calls, monkeypatch):
    monkeypatch.setattr(backend, "_warned_of_gradients", False)
    model, x = network(), torch.randn(3, 12)
    compiled = dynamo(model)
    with torch.enable_grad(), pytest.warns(tg.TensorglassWarning, match=r"torch\.no_grad") as caught:
        (compiled(x).sum() + compiled(x[:2]).sum()).backward()
    assert [w.category for w in caught].count(tg.TensorglassWarning) == 1
    assert_same(model[3].bias.grad, torch.full((5,), 5.0))
    assert not calls
    assert_same(compiled(x), model(x))
    assert calls


def test_options_reach_the_compiler(dynamo, caplog):
    model, x = network(), torch.randn(3, 12)
    with caplog.at_level(logging.INFO, "tensorglass"):
        assert_same(dynamo(model, options={"deny": ["gelu"]})(x), model(x))
    assert "aten.gelu in '1'" in caplog.text
    with pytest.raises(BackendCompilerFailed, match="on the deny list"):
        dynamo(model, options={"deny": ["gelu"], "strict": True})(x)
