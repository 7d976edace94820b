"""The work that tracing skips, which must leave the graph as `torch.export` alone would make it."""

from contextlib import nullcontext

import pytest
import torch
from support.helpers import run_python
from torch import nn
from torch.fx.experimental import proxy_tensor
from torch.nn import functional as F

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch import export


class LookAlikeCalls(nn.Module):
    """Makes calls that differ from earlier ones only in one thing that changes their results."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.narrow = nn.BatchNorm2d(2)
        self.wide = nn.BatchNorm2d(4)

    def forward(self, x):
        whole = x.long()
        channels_last = x.contiguous(memory_format=torch.channels_last)
        results = [
            self.narrow(x),
            self.narrow(channels_last),
            self.wide(torch.cat([x, x], 1)),
            self.narrow(x[:, :, :1]),
        ]
        results += [x.relu(), x.mT.relu(), channels_last.relu(), whole.relu(), x[:0].relu(), x[0].relu()]
        results += [
            whole * 2,
            whole * 2.0,
            whole * True,
            x * x[:, :1],
            x[:, :1] * x,
            x * x.double(),
            x * x.double().sum(),
        ]
        results += [torch.div(whole, 2, rounding_mode=mode) for mode in ("floor", None)]
        results += [y.clone(memory_format=torch.channels_last) for y in (x.sum((1, 2, 3), keepdim=True), x)]
        results += [+x, +x, x.conj_physical(), x.conj_physical(), self.linear(x), self.linear(x)]
        with torch.autocast("cpu", torch.bfloat16):
            results.append(self.linear(x))
        with torch.enable_grad():
            results.append(x if self.linear(x).requires_grad else -x)
        return [*results, self.linear(x)]


def described_graph(model, *args):
    """List each node with its source, its result's type and layout, and the first node whose storage it shares."""
    owners = {}
    described = []
    for node in export.capture(model, args, None, None).eager_graph.module.graph.nodes:
        x = node.meta.get("val")
        described.append((node.format_node(), node.stack_trace, node.meta.get("nn_module_stack")))
        if isinstance(x, torch.Tensor):
            described.append((x.dtype, x.shape, x.stride(), owners.setdefault(x.untyped_storage()._cdata, node.name)))
    return described


def test_reusing_result_types_changes_nothing_in_the_graph(monkeypatch):
    model = LookAlikeCalls().eval()
    x = torch.randn(2, 2, 3, 4)
    reusing = described_graph(model, x)
    monkeypatch.setattr(export, "reusing_result_types", nullcontext)
    assert reusing == described_graph(model, x)


def test_only_the_first_of_like_layers_runs_on_fake_tensors(monkeypatch):
    ran = []
    proxy_call = proxy_tensor.proxy_call

    def record(mode, op, *rest):
        ran.append(op.__name__)
        return proxy_call(mode, op, *rest)

    monkeypatch.setattr(proxy_tensor, "proxy_call", record)
    layers = [(nn.Conv2d(c, out, 1), nn.BatchNorm2d(out), nn.ReLU()) for c, out in ((2, 2), (2, 2), (2, 3))]
    export.capture(nn.Sequential(*sum(layers, ())).eval(), (torch.randn(1, 2, 4, 4),), None, None)
    assert ran == ["conv2d.default", "batch_norm.default", "relu.default", "conv2d.default"]


def test_a_norm_of_the_wrong_width_is_refused_after_a_right_one():
    def model(x, right, wrong):
        return F.batch_norm(F.batch_norm(x, right, right), wrong, wrong)

    with pytest.raises(CaptureError):
        export.capture(model, (torch.randn(1, 2, 4, 4), torch.ones(2), torch.ones(3)), None, None)


def test_a_traced_graph_becomes_python_only_when_it_is_called():
    x = torch.randn(3)
    graph = export.capture(lambda x: (x + 1).relu_(), (x,), None, None).eager_graph
    assert not hasattr(graph.module, "_code")
    assert torch.equal(graph([x], {})[0], (x + 1).relu())


@pytest.mark.long
def test_aot_autograd_is_imported_only_by_what_needs_it():
    script = """
        import sys, torch, tensorglass as tg

        def writes(x):
            y = x + 1
            y[0].mul_(2)
            return y

        x = torch.ones(2, 2)
        tg.compile(torch.nn.Linear(2, 2), (x,))
        print("torch._functorch.aot_autograd" in sys.modules)
        print(torch.equal(tg.compile(writes, (x,))(x), writes(x)))
        functional = torch.export._trace._export(torch.nn.ReLU(), (x,), strict=False, pre_dispatch=False)
        print(torch.equal(functional.module()(x), x))
    """
    assert run_python(script).split() == ["False", "True", "True"]
