"""Sizes that the data decides, and loops, from PyTorch."""

import pytest
import torch
from support.helpers import assert_same
from torch import nn
from torch._higher_order_ops import while_loop

import tensorglass as tg


def with_positives(count, shape=(4, 6)):
    """Make a tensor in which exactly `count` elements are above zero."""
    generator = torch.Generator().manual_seed(count)
    x = -torch.rand(shape, generator=generator) - 0.1
    x.view(-1)[torch.randperm(x.numel(), generator=generator)[:count]] *= -1
    return x


def check_every_count(model, **options):
    engine = tg.compile(model, (with_positives(7),), **options)
    for count in (7, 0, 1, 2, 24):
        assert_same(engine(with_positives(count)), model(with_positives(count)))
    return engine


def assign(x):
    y = x.clone()
    y[x > 0] = x[x > 0].sqrt()
    return y


def assign_rows(x):
    y = x.clone()
    y[x[:, 0] > 0, 1] = x[x[:, 0] > 0][:, 2] * 2
    return y


def assign_first(x):
    y = x.clone()
    y[x > 0] = x[x > 0][:1]
    return y


NATIVE = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "nonzero-scalar": lambda x: (x.amax() > 0).nonzero(),
    "where": lambda x: torch.where(x > 0),
    "argwhere": lambda x: torch.argwhere(x.relu()),
    "mask": lambda x: x[x > 0].exp(),
    "mask-of-rows": lambda x: x[x.amax(1) > 0] @ x.t(),
    "mask-of-columns": lambda x: x[:, x.amax(0) > 0].softmax(0),
    "mask-and-position": lambda x: x[x[:, 0] > 0, 2],
    "mask-of-mask": lambda x: (y := x[x > 0])[y > 0.5],
    "masked-select": lambda x: x[:, :1].masked_select(x > 0),
    "reduction": lambda x: x[x > 0].sum() + x,
    "mean": lambda x: x[x > 0].mean(),
    "count-as-a-number": lambda x: x * x[x > 0].shape[0],
    "concatenation": lambda x: torch.cat([x[x > 0], x[x < -0.5]]),
    "best-three": lambda x: x[x > 0].sort(descending=True).values[:3],
    "slices": lambda x: (x[x > 0][-3:], x[x > 0][1:-1:2]),
    "assignment": assign,
    "assignment-to-rows": assign_rows,
    "assignment-of-one": assign_first,
}


@pytest.mark.parametrize("name", NATIVE)
def test_one_engine_takes_every_count(name):
    check_every_count(NATIVE[name], strict=True)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.flatten()[(x.flatten() > 0).nonzero().squeeze()] + 1,
        lambda x: torch.unique(x[x > 0].round()) + 1,
        lambda x: x * (x[x > 0].shape[0] * 0.5),
    ],
)
def test_a_fallback_takes_late_sizes(model):
    assert check_every_count(model).report.fallbacks


def test_a_count_can_be_an_output():
    check_every_count(lambda x: (x[x > 0].shape[0], x + 1))


def test_masks_work_with_dynamic_shapes_in_a_saved_engine(tmp_path):
    model = NATIVE["mask-of-rows"]
    tg.compile(model, (with_positives(7),), dynamic_shapes=({0: torch.export.Dim("n")},)).save(tmp_path / "model.tg")
    engine = tg.load(tmp_path / "model.tg")
    for rows, count in (1, 0), (3, 2), (300, 100):
        x = with_positives(count, (rows, 6))
        assert_same(torch.as_tensor(engine(x)), model(x))


def test_a_count_that_eager_mode_refuses_is_refused():
    engine = tg.compile(lambda x: x[x > 0] + torch.arange(7), (with_positives(7),), strict=True)
    with pytest.raises(tg.InputError, match=r"data decides|must be equal"):
        engine(with_positives(8))
    assert engine(with_positives(7)).shape == (7,)


def test_branches_may_differ_in_shape():
    def model(x):
        return torch.cond(x.amax() > 0, lambda x: x[:1] * 2, lambda x: x[1:] + 1, (x,)).sum(1)

    check_every_count(model, strict=True)


def test_a_count_can_decide_a_branch():
    def model(x):
        return torch.cond(x[x > 0].shape[0] > 1, torch.sin, torch.cos, (x,))

    check_every_count(model, strict=True)


class Halving(nn.Module):
    """Applies a layer and halves the result until it is small, and counts the steps."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6, bias=False)

    def forward(self, x):
        def step(count, y):
            return count + 1, self.layer(y) / 2

        return while_loop(lambda _, y: y.abs().amax() > 0.01, step, (torch.tensor(0), x))


def test_a_loop_runs_as_often_as_the_data_says():
    model = Halving()
    engine = tg.compile(model, (torch.ones(4, 6),), strict=True)
    for scale in (0, 1, 1e6):
        x = torch.randn(4, 6) * scale
        assert_same(engine(x), model(x))


def test_a_loop_may_carry_an_int():
    def model(x):
        last, total = while_loop(lambda i, _: i < 3, lambda i, total: (i + 1, total + x * i), (-2, x * 0))
        return total + last

    check_every_count(model, strict=True)


def test_a_loop_may_use_a_mask():
    def model(x):
        return while_loop(lambda y: y.amax() > 0, lambda y: (y - y[y > 0].mean() - 0.01,), (x,))

    check_every_count(model, strict=True)


def test_a_fallback_in_a_loop_leaves_the_loop_to_pytorch():
    def model(x):
        return while_loop(lambda y: y.amax() > 0.2, lambda y: (y.tanh() - 0.1,), (x,))

    (fallback,) = check_every_count(model, deny=["aten.tanh"]).report.fallbacks
    assert fallback.reason == "it calls aten.tanh, and it is on the deny list"


@pytest.mark.parametrize("model", [NATIVE["mask-of-rows"], NATIVE["where"], Halving()], ids=["mask", "where", "loop"])
def test_torch_compile_runs_them_natively(model):
    compiled = torch.compile(model, backend="tensorglass", fullgraph=True, options={"strict": True})
    for count in (7, 0, 1):
        assert_same(compiled(with_positives(count)), model(with_positives(count)))
