"""Sorting, searching and recurrent layers."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same, check, kernel_kinds, with_specials
from torch import nn
from torch.export import Dim

import tensorglass as tg


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_sorting_is_stable_with_nan_last(dtype):
    x = torch.randint(-9, 9, (7, 131)).to(dtype)
    x = with_specials(x, nan, -nan, inf, -inf, -0.0) if dtype.is_floating_point else x
    check(lambda x: (*x.sort(stable=True), *x.sort(dim=0, stable=True, descending=True)), x, tolerance=0)


@pytest.mark.parametrize("count", [1, 5, 400, 1000])
def test_top_k_whatever_the_order_of_the_row(count):
    ramp = torch.arange(1000.0)
    x = torch.stack([ramp, -ramp, torch.randperm(1000).float()])
    check(lambda x: (*x.topk(count), *x.topk(count, largest=False), *x.kthvalue(count), *x.median(1)), x, tolerance=0)


def test_top_k_of_a_dynamic_row():
    engine = tg.compile(lambda x: x.topk(2).values, (torch.randn(9),), dynamic_shapes=({0: Dim.AUTO},), strict=True)
    for x in (torch.randn(2), torch.randn(700)):
        assert_same(engine(x), x.topk(2).values, 0)
    with pytest.raises(tg.InputError):
        engine(torch.randn(1))


def test_searching_running_extremes_and_bags():
    def model(x, edges, index, offsets):
        bags = [F.embedding_bag(index, x.nan_to_num(), offsets, mode=mode) for mode in ("sum", "mean", "max")]
        return torch.bucketize(x, edges), torch.searchsorted(edges, x, right=True), *x.cummax(1), *x.cummin(0), *bags

    x = with_specials(torch.randint(-4, 5, (6, 21)).float(), nan)
    check(model, x, torch.tensor([-2.0, 0, 0, 1, 3]), torch.randint(6, (9,)), torch.tensor([0, 0, 4, 4, 9]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(7, 21, 2, bidirectional=True, batch_first=True, dropout=0.5),
        lambda: nn.GRU(7, 35, bidirectional=True),
        lambda: nn.RNN(7, 5, 2, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers(each_isa, layer):
    check(layer().eval(), torch.randn(11, 13, 7))


def test_a_long_sequence_is_one_step_and_starts_from_the_given_state():
    engine = check(nn.LSTM(4, 8).eval(), torch.randn(60, 4), (torch.randn(1, 8), torch.randn(1, 8)))
    assert kernel_kinds(engine).count("recurrence") == 1 and len(engine.report.kernels) < 8


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(7, 9, proj_size=4),
        lambda: nn.GRU(7, 9).double(),
        lambda: nn.LSTMCell(7, 9),
        lambda: nn.GRUCell(7, 9),
    ],
)
def test_other_recurrent_layers(layer):
    model = layer().eval()
    check(model, torch.randn(3, 7, dtype=next(model.parameters()).dtype))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_dynamic_length_and_batch(layer):
    recurrent, sizes = layer(4, 5, batch_first=True, bidirectional=True), {0: Dim("batch"), 1: Dim("length", max=64)}

    def model(x):
        return recurrent((x + 1).relu_())

    engine = tg.compile(model, (torch.randn(3, 6, 4),), dynamic_shapes=(sizes,), strict=True)
    for x in (torch.randn(1, 1, 4), torch.randn(11, 40, 4)):
        assert_same(engine(x), model(x))
