"""Lets export trace a recurrent layer without walking through its steps, which would fix the sequence's length."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._export.utils import _is_preservable_cia_op
from torch._subclasses.fake_tensor import is_fake

from tensorglass.ir.recurrence import CELLS


def _shapes_only(tracer: int, original: Callable[..., Any], x: Tensor, initial: Any, *settings: Any) -> Any:
    if threading.get_ident() != tracer or not is_fake(x):
        return original(x, initial, *settings)
    states, (*_, both_ways, batch_first) = [initial] if isinstance(initial, Tensor) else initial, settings
    by_time = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*by_time.shape[:2], (1 + both_ways) * states[0].shape[2])
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


@contextmanager
def recurrent_layers_as_shapes() -> Iterator[None]:
    """Sound only because export keeps these operators whole in its graph, and runs them just for their shapes."""
    ops = [op for name in CELLS if _is_preservable_cia_op(op := getattr(torch.ops.aten, name).input)]
    places: list[tuple[Any, Any]] = [(op.py_kernels, key) for op in ops for key in op.py_kernels]
    places += [(decomposition_table, op) for op in ops if op in decomposition_table]
    originals = [table[key] for table, key in places]

    def install(functions: Iterable[Any]) -> None:
        for (table, key), function in zip(places, functions, strict=True):
            table[key] = function
        for op in ops:
            op._dispatch_cache.clear()

    install(functools.partial(_shapes_only, threading.get_ident(), original) for original in originals)
    try:
        yield
    finally:
        install(originals)
