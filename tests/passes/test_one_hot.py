"""A matmul of one-hot rows becomes a lookup that gives the same results."""

import pytest
import torch
from support.helpers import check, kernel_kinds
from torch import nn


class OneHotLinear(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.register_buffer("classes", classes)
        self.linear = nn.Linear(len(classes), 20)

    def forward(self, keys):
        return self.linear((keys[..., None] == self.classes).float()).relu()


@pytest.mark.parametrize("classes", [torch.arange(37), torch.tensor([5.0, torch.nan, -0.0, 5.0, 40.0])])
def test_keys_that_match_one_class_or_several_or_none(classes):
    keys = torch.arange(-3, 45).reshape(4, 12).to(classes.dtype)
    assert "matmul" not in kernel_kinds(check(OneHotLinear(classes), keys))


def test_an_infinite_weight_spoils_its_column_as_in_the_matmul():
    model = OneHotLinear(torch.arange(9))
    model.linear.weight.data[3, 4] = torch.inf
    assert "matmul" not in kernel_kinds(check(model, torch.arange(11)))


def test_rows_with_a_key_for_each_class_stay_a_matmul():
    model = OneHotLinear(torch.arange(9))
    engine = check(lambda keys: model.linear((keys == model.classes).float()), torch.randint(9, (30, 9)))
    assert "matmul" in kernel_kinds(engine)
