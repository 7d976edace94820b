"""Puts a PyTorch model in inference mode while a task traces it."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Have `model` do inference in float32 for the length of a `with` block, and then restore each module's mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        # Only `precision` lowers the precision, whatever block the caller is in.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
