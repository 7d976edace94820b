"""Attention that a PyTorch model writes out as two matmuls and a softmax becomes one kernel."""

import math

import pytest
import torch
import transformers
from support.helpers import assert_same, check, hooked, kernel_kinds
from torch import nn

import tensorglass as tg

LOWEST = torch.finfo(torch.float32).min


def huge_then_scaled(x):
    return x * 1e19 * 1e-19


FORMS = {
    "scaled scores": lambda q, k, v, mask: (q @ k.mT / math.sqrt(q.shape[-1]) + mask).softmax(-1) @ v,
    "scaled queries": lambda q, k, v, mask: (mask + (q * 0.3) @ k.mT).softmax(-1) @ v,
    "a negative scale": lambda q, k, v, mask: (q @ k.mT * -0.5 + mask).softmax(-1) @ v,
    "a scale of zero": lambda q, k, v, mask: (q @ k.mT * 0.0 + mask).softmax(-1) @ v,
    "no mask": lambda q, k, v, mask: torch.softmax(torch.matmul(q, k.transpose(2, 3)), dim=3) @ v,
    "bmm": lambda q, k, v, mask: torch.bmm(torch.bmm(q[0], k[0].mT).softmax(-1), v[0]),
    "one head": lambda q, k, v, mask: (q[:1, :1] @ k[:1, :1].mT * 0.3 + mask[:1]).softmax(-1) @ v[:1, :1],
    "a batch of one": lambda q, k, v, mask: (q[0, :1] @ k[0, :1].mT).softmax(-1) @ v[0, :1],
    "huge operands, scaled first": lambda q, k, v, mask: (huge_then_scaled(q) @ huge_then_scaled(k).mT).softmax(-1) @ v,
}


def operands(queries=19, keys=23, hidden=-math.inf):
    """The mask hides some keys, and every key from the first query."""
    mask = torch.zeros(2, 1, queries, keys).masked_fill(torch.rand(2, 1, queries, keys) < 0.3, hidden)
    mask[:, :, 0] = hidden
    return torch.randn(2, 3, queries, 8), torch.randn(2, 3, keys, 8), torch.randn(2, 3, keys, 5), mask


@pytest.mark.parametrize("hidden", [-math.inf, LOWEST])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_kernel_with_eagers_result(form, hidden):
    kinds = kernel_kinds(check(FORMS[form], *operands(hidden=hidden)))
    assert kinds.count("attention") == 1 and "matmul" not in kinds


def test_scores_that_are_needed_elsewhere_are_not_computed_twice():
    def attend(q, k, v, mask):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert "attention" not in kernel_kinds(check(attend, *operands()))


def test_the_report_lists_each_operator_that_was_fused():
    engine = tg.compile(FORMS["scaled scores"], operands(), strict=True)
    (kernel,) = (x for x in engine.report.kernels if x.name.startswith("attention"))
    assert {"aten.matmul", "aten.div", "aten.add", "aten.softmax"} <= set(kernel.operators)


def test_check_finite_blames_the_operator_inside_the_kernel():
    engine = tg.compile(FORMS["scaled scores"], operands(), check_finite=True)
    with pytest.raises(tg.NotFinite) as raised:
        engine(*operands())
    assert raised.value.operator == "aten.softmax" and raised.value.kernel.startswith("attention")


def test_every_size_may_be_dynamic():
    auto = dict.fromkeys(range(4), torch.export.Dim.AUTO)
    engine = tg.compile(FORMS["scaled queries"], operands(), dynamic_shapes=[auto] * 4, strict=True)
    q, k, v, mask = operands(70, 3)
    wide = q.repeat(1, 1, 1, 5), k.repeat(1, 1, 1, 5), v.repeat(1, 1, 1, 9), mask
    assert_same(engine(*wide), FORMS["scaled queries"](*wide), 1e-4)
    assert "attention" in kernel_kinds(engine)


def test_a_module_inside_the_pattern_can_still_be_recorded():
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.softmax = nn.Softmax(-1)

        def forward(self, q, k, v):
            return self.softmax(q @ k.mT) @ v

    model = Attend().eval()
    args = operands()[:3]
    engine = tg.compile(model, args, strict=True)
    with engine.record(["softmax"]) as recording:
        engine(*args)
    assert kernel_kinds(engine).count("attention") == 1
    assert_same(torch.from_numpy(recording[-1]["softmax"]), hooked(model, *args)["softmax"])


def test_the_eager_attention_of_transformers(route):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 50}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=99, attn_implementation="eager", **sizes)).eval()
    args = torch.randint(99, (2, 19)), (torch.arange(19) < torch.tensor([[19], [0]])).long()
    compiled = route(model, *args)
    compiled(*args)
    with tg.profile() as profile:
        assert_same(compiled(*args).last_hidden_state, model(*args).last_hidden_state)
    assert sum(row.calls for row in profile.rows() if row.name.startswith("attention")) == 2
