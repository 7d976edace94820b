"""Forward hooks that flatten a model's result for export, and reject side effects that tracing would miss."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.graph_signature import is_traced
from tensorglass.frontends.pytorch.sources import tensors_in
from tensorglass.program.pytrees import PyTree


@contextmanager
def flattening_results(module: nn.Module) -> Iterator[list[PyTree]]:
    """Make `module` return a flat tuple of its traced values, and yield a list that gets each call's result pytree.

    Export knows only registered containers. Given just the tensors, it needs to know none.
    A call raises `CaptureError` if it changes a container that it was given, or assigns to a tensor's `.data`.
    """
    results: list[PyTree] = []
    snapshot: _CallSnapshot

    def before_call(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal snapshot
        snapshot = _CallSnapshot(module, args, kwargs)

    def after_call(module: nn.Module, args: Any, kwargs: Any, result: Any) -> tuple[Any, ...]:
        snapshot.check_unchanged(args, kwargs)
        leaves: list[Any] = []
        results.append(PyTree.of(result, is_traced, leaves))
        return tuple(leaves)

    with (
        module.register_forward_pre_hook(before_call, with_kwargs=True),
        module.register_forward_hook(after_call, with_kwargs=True),
    ):
        yield results


class _CallSnapshot:
    """The contents of a call's argument containers, and the storage of each argument and weight, before it runs."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.items, self.structure = _flatten_containers((args, kwargs))
        tensors = (*module.parameters(), *module.buffers(), *tensors_in((args, kwargs)))
        self.storages = [(x, x.untyped_storage()) for x in tensors if x.layout is torch.strided]

    def check_unchanged(self, args: Any, kwargs: Any) -> None:
        """Raise `CaptureError` if a container now holds other items, or a tensor now has another storage."""
        items, structure = _flatten_containers((args, kwargs))
        if structure != self.structure or any(map(operator.is_not, items, self.items)):
            raise CaptureError(
                "The model changes a list or a dict that it is given, which an engine can't do for its caller. "
                "Return the new one, or use torch.compile(model, backend='tensorglass')."
            )
        if any(x.untyped_storage() is not storage for x, storage in self.storages):
            raise CaptureError(
                "The model assigns to a tensor's .data, which tracing can't see. Write to it with .copy_() instead."
            )


def _flatten_containers(value: Any) -> tuple[list[Any], Any]:
    """Flatten a pytree through lists, tuples and dicts only."""
    return pytree.tree_flatten(value, is_leaf=lambda x: not isinstance(x, list | tuple | dict))
