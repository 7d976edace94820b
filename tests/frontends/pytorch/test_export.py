"""What tracing accepts, and what it refuses."""

import collections

import pytest
import torch
from support.helpers import check
from torch import nn

import tensorglass as tg


@pytest.mark.parametrize("change", [lambda x, held: held["list"].append(x), lambda x, held: held.update(first=x * 2)])
def test_a_change_to_a_container_is_refused_and_not_lost(change):
    with pytest.raises(tg.CaptureError, match="changes a list or a dict"):
        tg.compile(change, (torch.ones(2), {"list": [], "first": torch.ones(2)}))


def test_tensors_in_an_unknown_container_are_refused():
    with pytest.raises(tg.CaptureError, match="deque"):
        tg.compile(lambda x: collections.deque([x + 1]), (torch.ones(2),))


def test_the_module_of_an_exported_program():
    x = torch.randn(3, 4)
    check(torch.export.export(nn.Linear(4, 2), (x,)).module(), x)


class Halving(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight * 0.5
        return super().forward(x)


def test_an_assignment_to_data_in_the_model_is_never_lost(dynamo):
    model, x = Halving(1, 1, bias=False), torch.ones(1)
    model.weight.fill_(8)
    with pytest.raises(tg.CaptureError, match=r"\.data"):
        tg.compile(model, (x,))
    with pytest.warns(tg.TensorglassWarning, match=r"\.data"):
        assert [dynamo(model)(x).item() for _ in range(3)] == [4, 2, 1]


def test_a_model_that_cannot_be_traced_gets_its_line_and_a_way_forward():
    def branch(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(
        tg.CaptureError, match=rf"(?s)test_export.py:{branch.__code__.co_firstlineno + 1}\b.*torch.compile"
    ):
        tg.compile(branch, (torch.tensor([0.5, 1.0, 2.0]),))
