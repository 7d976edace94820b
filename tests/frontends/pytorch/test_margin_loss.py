"""`multilabel_margin_loss`, whose decomposition in PyTorch counts the labels after a sample's first -1."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same

import tensorglass as tg

LABELS = torch.tensor([[3, 0, -1, 2, 2], [-1, 1, 1, 1, 1], [4, 4, 1, -1, -1], [0, 1, 2, 3, 4]])


def losses(x, labels):
    by_reduction = [F.multilabel_margin_loss(x, labels, reduction=kind) for kind in ("none", "mean", "sum")]
    return *by_reduction, F.multilabel_margin_loss(x[0], labels[0], reduction="none")


def test_labels_end_at_the_first_minus_one(route):
    x = torch.randn(4, 5)
    engine = route(losses, x, LABELS)

    for special in (0.5, math.nan, math.inf, -math.inf):
        for column in range(5):
            scores = x.index_fill(1, torch.tensor(column), special)
            assert_same(engine(scores, LABELS), losses(scores, LABELS))
    for invalid in (5, -2):
        with pytest.raises(tg.TensorglassError):
            engine(x, LABELS.index_fill(1, torch.tensor(4), invalid))
