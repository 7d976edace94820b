"""Operators and argument combinations that the catalogue does not reach."""

import pytest
import torch
from support.helpers import assert_same
from torch import nn


@pytest.mark.parametrize("norm_first", [False, pytest.param(True, marks=pytest.mark.long)])
def test_pytorchs_fused_encoder_layer(dynamo, norm_first):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding, future = torch.randn(2, 5, 8), torch.arange(10).view(2, 5) > 7, torch.ones(5, 5).triu(1).bool()
    for masks in ((), (future,), (None, padding), (future, padding)):
        assert_same(dynamo(model, options={"strict": True})(x, *masks), model(x, *masks))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.index_fill(0, torch.tensor([-1]), 2),
        lambda x: nn.functional.one_hot((x > 0).long(), 3),
        lambda x: (x.half().round() + 4) // 0.1,
        lambda x: ((x * 1e19).std() / 1e19, (x * 1e-25).std(1) * 1e25),
        lambda x: (*torch.native_dropout(x, 0.5, False), torch.rrelu(x)),
        lambda x: nn.functional.scaled_dot_product_attention(*[x.double()[None, None]] * 3, is_causal=True),
        lambda x: ((y := x + 1).unfold(1, 2, 3).mT.mul_(2), y * 1)[1],
        lambda x: torch.vmap(torch.sin)(x),
    ],
)
def test_corners_of_operators(route, model):
    x = torch.randn(5, 19)
    assert_same(route(model, x)(x), model(x))
