"""The table of our own decompositions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorglass.frontends.pytorch.lowerings.registry import Function, registering

# Each takes all the schema's arguments by position. It must ask nothing about a size that might be dynamic.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decomposes(names: str) -> Callable[[Function], Function]:
    return registering(DECOMPOSITIONS, names)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
