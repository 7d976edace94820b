"""The table of our own decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.lowerings.registry import Function, registering

# By overload. Each takes all the schema's arguments by position, and must not branch on a size that may be dynamic.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decomposes(names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a decomposition for the operators in `names`, written as for `lowers`."""
    return registering(DECOMPOSITIONS, names)


def widened(x: Tensor) -> Tensor:
    """Convert a 16-bit float tensor to float32, in which eager mode computes. Any other is returned as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
