"""Runs a model in eager PyTorch, and keeps each module's output under the name that an engine gives it."""

import functools
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tensorglass.frontends.pytorch.sandbox import Sandbox
from tensorglass.frontends.pytorch.sources import named_modules, numbered, tensors_in
from tensorglass.program.pytrees import PyTree
from tensorglass.runtime.pytorch.tensors import DTYPES, from_numpy, to_numpy

Arrays = dict[str, np.ndarray[Any, Any]]


def run_reference(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Arrays, list[Any]]:
    """Run a model eagerly. Return its modules' outputs, in the order in which they finish, and its flattened results.

    A result that is not a plain tensor is None. The arguments and the model are left as they were.
    """
    model = _uncompiled(model)
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    module_outputs: Arrays = {}
    call_counts: Counter[str] = Counter()

    def keep_output(path: str, module: nn.Module, args: Any, output: Any) -> None:
        for position, tensor in enumerate(tensors_in(output)):
            if _is_plain(tensor):
                module_outputs[numbered(path, call_counts[path], position)] = _copy_to_numpy(tensor)
        call_counts[path] += 1

    sandbox = Sandbox(model)
    if sandbox.has_aliases:  # Its code also reaches it by another name, and may not work on a replica.
        sandbox = Sandbox(model, in_place=True)
    buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
    with torch.no_grad(), sandbox.running(buffers), ExitStack() as undo:
        model = sandbox.model
        if isinstance(model, nn.Module):
            for path, module in named_modules(model):
                undo.enter_context(module.register_forward_hook(functools.partial(keep_output, path)))
        args, kwargs = pytree.tree_map(_copy_argument, (args, dict(kwargs)))
        results: list[Any] = []
        PyTree.of(model(*args, **kwargs), lambda x: isinstance(x, Tensor), results)
        return module_outputs, [_copy_to_numpy(x) if _is_plain(x) else None for x in results]


def weights_of(model: Any) -> Arrays:
    """Give a model's parameters and buffers by name, as arrays that share their memory."""
    model = _uncompiled(model)
    if not isinstance(model, nn.Module):
        return {}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: to_numpy(x) for name, x in named if _is_plain(x)}


def _uncompiled(model: Any) -> Any:
    """Unwrap the module inside a result of `torch.compile`. Any other model is returned as it is."""
    return getattr(model, "_orig_mod", model)


def _is_plain(x: Any) -> bool:
    """Tell whether `x` is a dense tensor of a dtype that engines support."""
    return isinstance(x, Tensor) and x.dtype in DTYPES and x.layout is torch.strided and not x.is_nested


def _copy_to_numpy(x: Tensor) -> np.ndarray[Any, Any]:
    return to_numpy(x.detach().cpu().resolve_neg()).copy()


def _copy_argument(x: Any) -> Any:
    """Copy an array or a tensor into a new tensor, which the model is free to mutate."""
    if isinstance(x, Mapping):
        return pytree.tree_map(_copy_argument, dict(x))
    if isinstance(x, np.ndarray):
        x = from_numpy(x.astype(x.dtype.newbyteorder("=")))
    return x.detach().clone() if isinstance(x, Tensor) else x
