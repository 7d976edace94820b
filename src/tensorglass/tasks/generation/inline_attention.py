"""Intercepts attention with ALiBi that a model computes inline, without Transformers' attention interface.

Such a model adds its bias in `baddbmm(bias, q, k^T)`, and weights its values in the `bmm(weights, v)` that follows.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Scores(NamedTuple):
    """The arguments of the `baddbmm` that computes an attention's scores. Its batches are the heads."""

    input: Tensor
    batch1: Tensor
    batch2: Tensor
    beta: float = 1
    alpha: float = 1


class InlineAttention(TorchFunctionMode):
    """A mode in which each `bmm` that follows a `baddbmm` gives the result of an attention function instead.

    That function is called as by the attention interface, but with no module, and with the setting `alibi[head, key]`.
    What the model does between the two matmuls becomes dead code, so the caller must check that it is only a softmax.
    """

    def __init__(self, attend: Callable[..., Any]) -> None:
        super().__init__()
        self._attend = attend
        self._scores: _Scores | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.baddbmm, Tensor.baddbmm):
            self._scores = _Scores(*args, **kwargs)
        elif function in (torch.bmm, Tensor.bmm) and self._scores is not None:
            scores = self._scores
            self._scores = None
            q = scores.batch1[None]
            k = scores.batch2.transpose(1, 2)[None]
            v = args[1][None]
            output, _ = self._attend(None, q, k, v, scaling=scores.alpha, alibi=scores.input[:, -1] * scores.beta)
            return output[0].transpose(0, 1)
        return function(*args, **kwargs)


@contextlib.contextmanager
def running_modules(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Keep a stack of the modules of `model` that are being called, for the length of a `with` block."""
    stack: list[nn.Module] = []

    def leave(*_: Any) -> None:
        stack.pop()

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: stack.append(module)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield stack
