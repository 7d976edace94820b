"""Recurrent layers under autocast, whose result types depend on which of PyTorch's kernels would run."""

import pytest
import torch
from support.helpers import assert_same, long_except
from torch import nn

import tensorglass as tg

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(8, 8),
    "deep-lstm": lambda: nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True),
    "projected-lstm": lambda: nn.LSTM(8, 8, proj_size=4),
    "gru": lambda: nn.GRU(8, 8),
    "rnn": lambda: nn.RNN(8, 8),
    "relu-rnn": lambda: nn.RNN(8, 8, nonlinearity="relu", bias=False),
    "linear-gru": lambda: nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 8)),
    "linear-lstm": lambda: nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 8)),
}
# A few roundings to bfloat16, each of up to 2^-8.
TOLERANCE = 2e-2


@pytest.fixture
def route(route):
    """Dynamo leaves recurrent layers to PyTorch unless it is told otherwise."""
    with torch._dynamo.config.patch(allow_rnn=True):
        yield route


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


@pytest.mark.parametrize("name", long_except(list(LAYERS), "lstm", "projected-lstm", "rnn", "linear-gru"))
def test_a_recurrent_layer_has_eagers_types(route, name):
    model = LAYERS[name]().eval()
    x = torch.randn(3, 2, 8)
    with autocast():
        assert_same(route(model, x)(x), model(x), TOLERANCE)


class Mixed(nn.LSTM):
    def forward(self, x):
        with autocast():
            return super().forward(x)


def test_a_model_that_turns_autocast_on_for_itself(route):
    model = Mixed(8, 8).eval()
    x = torch.randn(3, 2, 8)
    assert_same(route(model, x)(x), model(x), TOLERANCE)


def test_the_length_stays_dynamic():
    model = nn.LSTM(8, 8).eval()
    x = torch.randn(7, 2, 8)
    with autocast():
        engine = tg.compile(model, (x[:3],), dynamic_shapes=({0: torch.export.Dim("length")},), strict=True)
        assert_same(engine(x), model(x), TOLERANCE)
