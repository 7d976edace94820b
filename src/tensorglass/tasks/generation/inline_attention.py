"""Intercepts attention that a model computes inline, without Transformers' attention interface.

That is a matmul of queries and keys, a softmax, and a matmul with the values. What the model does to the scores in
between is measured once by `ScoreProbe`, and is dead code under `InlineAttention`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
_BIASED_MATMULS = (torch.baddbmm, Tensor.baddbmm)
_SOFTMAXES = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax)
# A dot product that is far larger than any bias, so that the scale can be read from its score to the last bit.
_LARGE_PRODUCT = 2.0**40


def _factors(function: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor] | None:
    """Give the two operands that a call multiplies, if it is a matmul."""
    if function in _MATMULS and len(args) == 2:
        return args[0], args[1]
    if function in _BIASED_MATMULS:
        named = dict(zip(("input", "batch1", "batch2"), args, strict=False)) | kwargs
        return named["batch1"], named["batch2"]
    return None


class ScoreProbe(TorchFunctionMode):
    """A mode that measures what inline attention does to its scores, in a batch of two sequences with one query each.

    After `expect_scores`, the next matmul gives 0 for the first sequence and a large number for the second. The softmax
    that follows then calls `report(scale, bias[head, key])`.
    """

    def __init__(self, report: Callable[[float, Tensor], None]) -> None:
        super().__init__()
        self._report = report
        self._expects_scores = False
        self._expects_softmax = False

    def expect_scores(self, expected: bool = True) -> None:
        self._expects_scores = expected

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._expects_scores and (factors := _factors(function, args, kwargs)):
            self._expects_scores = False
            self._expects_softmax = True
            q, k = factors
            known = {id(q): torch.zeros(q.shape), id(k): torch.ones(()).expand(k.shape)}
            known[id(q)][len(q) // 2 :, ..., 0] = _LARGE_PRODUCT
            args = [known.get(id(x), x) for x in args]
            kwargs = {name: known.get(id(x), x) for name, x in kwargs.items()}
        elif self._expects_softmax and function in _SOFTMAXES:
            self._expects_softmax = False
            bias, large = args[0].reshape(2, -1, args[0].shape[-1])
            self._report(float(large[0, -1]) / _LARGE_PRODUCT, bias)
        return function(*args, **kwargs)


class InlineAttention(TorchFunctionMode):
    """A mode in which the matmul after an attention's softmax gives the result of an attention function instead.

    Each of the `tokens` must be a sequence of its own. `attend` takes and gives `[token, head, feature]`.
    `is_attending` tells whether an attention module is running, so that a router's softmax is left alone.
    """

    def __init__(
        self, attend: Callable[[Tensor, Tensor, Tensor], Tensor], tokens: int, is_attending: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._attend = attend
        self._tokens = tokens
        self._is_attending = is_attending
        self._last_factors: tuple[Tensor, ...] = ()
        self._follows_softmax = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _SOFTMAXES:
            self._follows_softmax = self._is_attending()
        elif factors := _factors(function, args, kwargs):
            if self._follows_softmax:
                self._follows_softmax = False
                q, transposed_keys = self._last_factors
                weights, v = factors
                by_token = (x.reshape(self._tokens, -1, x.shape[-1]) for x in (q, transposed_keys.mT, v))
                return self._attend(*by_token).reshape(*weights.shape[:-1], v.shape[-1])
            self._last_factors = factors
        return function(*args, **kwargs)
