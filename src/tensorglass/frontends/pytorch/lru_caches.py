"""Keeps what a trace computes out of `functools.lru_cache`, whose entries can't be removed one by one."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tensorglass.frontends.pytorch.graph_signature import is_traced


class _CacheMiss(BaseException):
    """Abandons a cached function's call, which then stores nothing. No `except Exception` in it catches this."""


class _StopAtFirstFunction(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _CacheMiss


class _StopAtFirstOperator(TorchDispatchMode):
    """Catches what makes a tensor and is no PyTorch function, such as `from_numpy`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _CacheMiss


def read_only_cache(
    cache: Any, to_original: Callable[[Any], Any], to_replica: Callable[[Any], Any], original: Any
) -> Callable[..., Any]:
    """Make a stand-in for `cache` through which this thread reads the entries of `original` and adds no tensor to them.

    What it computes goes into a cache of its own. Other threads use `cache` as before. The two functions translate the
    arguments and the result, such as a method's `self`, between the model and its replica.
    """
    tracing_thread = threading.get_ident()
    function = cache.__wrapped__
    private = functools.lru_cache(**cache.cache_parameters())(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Dynamo, which traces the branches of `torch.cond`, ignores such caches itself.
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if threading.get_ident() != tracing_thread:
            return cache(*args, **kwargs)
        if any(map(is_traced, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        try:
            # The trace's own modes are off, so that an abandoned call leaves nothing in the graph.
            with _disable_current_modes(), _StopAtFirstOperator(), _StopAtFirstFunction():  # type: ignore[no-untyped-call]
                return to_replica(original(*map(to_original, args), **kwargs))
        except _CacheMiss:
            return private(*args, **kwargs)

    vars(call).update(cache_info=cache.cache_info, cache_clear=cache.cache_clear)
    return call
