"""Rounds one linear layer's weight to int4 blocks with error feedback, as GPTQ does. This needs PyTorch.

The result lies on a grid that `QuantizeBlocks` finds again, so nothing after this knows of calibration.
"""

import torch
from torch import Tensor

from tensorglass.ir.blocks import BLOCK
from tensorglass.tasks.generation.rounded_weights import HIGHEST, LOWEST, RoundedMatrix

# A block's weight of largest magnitude is mapped to minus one of these.
_LEVELS = (7, 7.25, 7.5, 7.75, 8, 8.25, 8.5, 9)
# This share of the mean of the inputs' squares is added to each, so that rare inputs don't get large corrections.
DAMPING = 0.02
# The errors of this many inputs' weights are passed on to the rest in one matmul.
_BATCH = 128


class InputStatistics:
    """The sums of products of a layer's inputs: in the quantized model with themselves, and with their own errors."""

    def __init__(self, features: int) -> None:
        self.gram = torch.zeros(features, features)
        self.drift = torch.zeros(features, features)

    def add(self, inputs: Tensor, exact: Tensor) -> None:
        """Count the rows of `inputs`, which the float model has as `exact`."""
        self.gram.addmm_(inputs.T, inputs)
        self.drift.addmm_(inputs.T, exact - inputs)


def round_with_feedback(weight: Tensor, statistics: InputStatistics) -> RoundedMatrix:
    """Round `weight[input, output]`, so that on the quantized model's inputs it gives the float model's outputs.

    A least-squares fit first makes up for the earlier layers' errors. Then the inputs are taken from the largest to
    the smallest, and the rounding error of each one's weights moves those of the inputs that are left.
    """
    gram = statistics.gram.double()
    gram.diagonal().add_(DAMPING * gram.diagonal().mean() + torch.finfo().tiny)
    importance = gram.diagonal().clone()
    order = importance.argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    del gram  # For a 7B model, each of these matrices takes up to a gigabyte.
    fitted = weight + inverse.float() @ (statistics.drift @ weight)
    block_scales = _block_scales(fitted, importance.float())
    # Row i of this factor says how an error at input i is best spread over the later ones.
    inverse = inverse[order[:, None], order]
    spread = torch.linalg.cholesky(inverse, upper=True).float()
    del inverse
    spread /= spread.diagonal()[:, None].clone()
    scales = block_scales[order // BLOCK]
    fitted[order] = _nearest_integers(_round_in_order(fitted[order], scales, spread), scales)
    return RoundedMatrix.of(fitted, block_scales)


def _round_in_order(rows: Tensor, scales: Tensor, spread: Tensor) -> Tensor:
    """Round `rows` in place from the first to the last, and pass each one's error on."""
    for start in range(0, len(rows), _BATCH):
        end = min(start + _BATCH, len(rows))
        errors = torch.empty_like(rows[start:end])
        for n in range(start, end):
            exact = rows[n] - spread[start:n, n] @ errors[: n - start]
            rows[n] = _on_grid(exact, scales[n])
            errors[n - start] = exact - rows[n]
        rows[end:] -= spread[start:end, end:].T @ errors
    return rows


def _nearest_integers(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).nan_to_num(0, 0, 0).round().clamp(LOWEST, HIGHEST)


def _on_grid(x: Tensor, scale: Tensor) -> Tensor:
    return _nearest_integers(x, scale) * scale


def _block_scales(weight: Tensor, importance: Tensor) -> Tensor:
    """Choose each bfloat16 scale `[block, output]`: the one with the least squared error, weighted by input."""
    inputs, outputs = weight.shape
    padding = -inputs % BLOCK
    blocks = torch.nn.functional.pad(weight, (0, 0, 0, padding)).view(-1, BLOCK, outputs)
    importance = torch.nn.functional.pad(importance, (0, padding)).view(-1, BLOCK, 1)
    extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    candidates = torch.stack([(extreme / -level).bfloat16().float() for level in _LEVELS])
    errors = [((blocks - _on_grid(blocks, scale)).square() * importance).sum(1, keepdim=True) for scale in candidates]
    best = candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
    return best[:, 0]
