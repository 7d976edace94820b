"""`torch.cond`."""

import pytest
import torch
from support.helpers import assert_same
from torch import nn
from torch.export import Dim

import tensorglass as tg


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x, first, second):
        shared = x.tanh()

        def inner(x):
            return torch.cond(second, lambda x: self.left(x).softmax(-1), lambda x: shared * 2, (x,)), x.sum(0)

        y, total = torch.cond(first, inner, lambda x: (self.right(x) + shared, x.amax(0)), (x,))
        return y + total


def test_nested_branches_with_weights(route):
    model, x, (no, yes) = Nested(), torch.randn(3, 5), torch.tensor([False, True])
    compiled = route(model, x, no.clone(), yes.clone())
    for first, second in ((no, no), (yes, no), (yes, yes), (no, yes)):
        want = model(x, bool(first), bool(second))
        assert_same(compiled(x, first.clone(), second.clone()), want)


@pytest.mark.parametrize("deny", [[], ["aten.index"], ["aten.max"]])
def test_the_branch_not_taken_does_not_run(deny):
    def model(table, index):
        return torch.cond(index.max() < 4, lambda: table[index].cumsum(0), lambda: index.float(), ())

    table, index = torch.randn(4), torch.tensor([1, 3])
    engine = tg.compile(model, (table, index), deny=deny)
    assert len(engine.report.fallbacks) == len(deny)
    assert_same([engine(table, index), engine(table, index + 99)], [table[index].cumsum(0), index + 99.0])


def test_a_condition_on_a_size():
    def model(x):
        return torch.cond(x.shape[0] > 4, torch.exp, torch.neg, (x,))

    engine = tg.compile(model, (torch.ones(9),), dynamic_shapes=({0: Dim.DYNAMIC},), strict=True)
    assert_same([engine(torch.ones(5)), engine(torch.ones(4))], [torch.ones(5).exp(), -torch.ones(4)])


def test_a_choice_may_replace_an_input_that_it_reads():
    def model(x):
        x.copy_(torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x.flip(0), (x,)))

    x = -torch.arange(40.0)
    tg.compile(model, (x,), strict=True)(x)
    assert_same(x, -torch.arange(40.0).flip(0))
