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
    """Stand in for a recurrent operator, giving fake tensors empty results of the right shapes without any step."""
    if not is_fake(x):
        return original(x, initial, *settings)
    states = [initial] if isinstance(initial, Tensor) else initial
    *_, bidirectional, batch_first = settings
    directions = 2 if bidirectional else 1
    time_major = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*time_major.shape[:2], directions * states[0].shape[2])
    if batch_first:
        output = output.transpose(0, 1)
    return output, *(state.new_empty(state.shape) for state in states)


def recurrent_layers_as_shapes() -> AbstractContextManager[None]:
    """Make recurrent operators compute only their shapes on fake tensors, while the context is open.

    This is sound only because export keeps these operators whole in its graph, and runs them just for their shapes.
    """
    ops = [getattr(torch.ops.aten, name).input for name in CELLS]
    return overriding([op for op in ops if _is_preservable_cia_op(op)], _shapes_only)
