"""Loss functions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorglass.frontends.pytorch.decompositions.registry import decomposes

# PyTorch's numbers for the `reduction` of a loss. Any other leaves one loss for each sample.
_MEAN = 1
_SUM = 2


@decomposes("multilabel_margin_loss")
def multilabel_margin_loss(x: Tensor, labels: Tensor, reduction: int) -> Tensor:
    return margin_loss_and_labels(x, labels, reduction)[0]


@decomposes("multilabel_margin_loss_forward")
def margin_loss_and_labels(x: Tensor, labels: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Add up the hinge of each labelled class against each other class, and mark the labelled classes.

    A sample's labels end at its first -1. PyTorch's decomposition also counts what follows, and compares every pair.
    """
    scores = torch.atleast_1d(x).double()
    listed = torch.atleast_1d(labels)
    classes = scores.shape[-1]
    is_counted = (listed == -1).cumsum(-1) == 0
    # A label that is out of range must raise, even after the end, which an index out of range does.
    is_invalid = (listed < -1) | (listed >= classes)
    positions = torch.where(is_invalid, classes, torch.where(is_counted, listed, 0))
    is_labelled = torch.zeros_like(listed).scatter_add(-1, positions, is_counted.long()) > 0

    # Only the rivals above a label's threshold have a hinge, and sorting makes those a suffix.
    rivals = scores.masked_fill(is_labelled | scores.isnan(), -math.inf).sort(-1).values
    suffix_sums = F.pad(rivals.flip(-1).cumsum(-1).flip(-1), (0, 1))
    thresholds = scores.gather(-1, positions) - 1
    first_above = torch.searchsorted(rivals, thresholds, right=True)
    hinges = suffix_sums.gather(-1, first_above) - (classes - first_above) * thresholds
    losses = torch.where(is_counted & (first_above < classes), hinges, 0).sum(-1) / classes
    if reduction == _MEAN:
        losses = losses.mean()
    elif reduction == _SUM:
        losses = losses.sum()
    return losses.to(x.dtype), is_labelled.to(x.dtype).reshape(labels.shape)
