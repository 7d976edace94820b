"""Replaces PyTorch's Python kernels for some operators, while this thread traces."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch._decomp import decomposition_table
from torch._ops import OpOverload


@contextmanager
def overriding(ops: Sequence[OpOverload], replacement: Callable[..., Any]) -> Iterator[None]:
    """Call `replacement` in place of the Python kernels and decompositions of `ops`, on this thread only.

    `replacement` takes the original kernel, and then its arguments.
    """
    entries: list[tuple[Any, Any]] = [(op.py_kernels, key) for op in ops for key in op.py_kernels]
    entries += [(decomposition_table, op) for op in ops if op in decomposition_table]
    originals = [table[key] for table, key in entries]
    tracing_thread = threading.get_ident()

    def kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == tracing_thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    def install(functions: Iterable[Any]) -> None:
        for (table, key), function in zip(entries, functions, strict=True):
            table[key] = function
        for op in ops:
            op._dispatch_cache.clear()

    install(functools.partial(kernel, original) for original in originals)
    try:
        yield
    finally:
        install(originals)
