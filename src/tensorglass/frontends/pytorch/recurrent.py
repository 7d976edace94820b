"""Lets export trace a recurrent layer without walking through its steps, which would fix the sequence's length."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._export.utils import _is_preservable_cia_op
from torch._subclasses.fake_tensor import is_fake

from tensorglass.frontends.pytorch.overrides import overriding
from tensorglass.ir.recurrence import CELLS


def _shapes_only(original: Callable[..., Any], x: Tensor, initial: Any, *settings: Any) -> Any:
    if not is_fake(x):
        return original(x, initial, *settings)
    states, (*_, both_ways, batch_first) = [initial] if isinstance(initial, Tensor) else initial, settings
    by_time = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*by_time.shape[:2], (1 + both_ways) * states[0].shape[2])
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


def recurrent_layers_as_shapes() -> AbstractContextManager[None]:
    """Sound only because export keeps these operators whole in its graph, and runs them just for their shapes."""
    ops = [op for name in CELLS if _is_preservable_cia_op(op := getattr(torch.ops.aten, name).input)]
    return overriding(ops, _shapes_only)
