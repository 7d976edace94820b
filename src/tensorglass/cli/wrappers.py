"""Gives any model the plain signature that every peer can export."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def tensors_of(result: Any) -> tuple[Tensor, ...]:
    return tuple(x for x in tree_leaves(result) if isinstance(x, Tensor))


class ByPosition(nn.Module):
    """Passes its inputs on under `names`, if there are any, and returns a tuple of tensors."""

    def __init__(self, model: Callable[..., Any], names: tuple[str, ...]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: Any) -> tuple[Tensor, ...]:
        named = dict(zip(self.names, inputs, strict=False))
        return tensors_of(self.model(*inputs[len(named) :], **named))
