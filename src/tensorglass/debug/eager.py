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

from tensorglass.frontends.pytorch.sources import named_modules, numbered, tensors_in
from tensorglass.program.pytrees import PyTree
from tensorglass.runtime.pytorch.tensors import DTYPES, from_numpy, to_numpy

Arrays = dict[str, np.ndarray[Any, Any]]


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in DTYPES and x.layout is torch.strided and not x.is_nested


def _copy(x: Tensor) -> np.ndarray[Any, Any]:
    return to_numpy(x.detach().cpu().resolve_neg()).copy()


def run_reference(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Arrays, list[Any]]:
    """The modules' outputs in the order they finish, and the results. Arguments and buffers are left as they were."""
    model = getattr(model, "_orig_mod", model)
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    outputs: Arrays = {}
    calls: Counter[str] = Counter()

    def keep(path: str, module: nn.Module, args: Any, output: Any) -> None:
        outputs.update(
            (numbered(path, calls[path], n), _copy(x)) for n, x in enumerate(tensors_in(output)) if _is_plain(x)
        )
        calls[path] += 1

    def fresh(x: Any) -> Any:
        if isinstance(x, Mapping):
            return pytree.tree_map(fresh, dict(x))
        x = from_numpy(x.astype(x.dtype.newbyteorder("="))) if isinstance(x, np.ndarray) else x
        return x.detach().clone() if isinstance(x, Tensor) else x

    with torch.no_grad(), ExitStack() as undo:
        for path, module in named_modules(model) if isinstance(model, nn.Module) else ():
            undo.enter_context(module.register_forward_hook(functools.partial(keep, path)))
        for buffer in model.buffers() if isinstance(model, nn.Module) else ():
            undo.callback(_restore, buffer, buffer.clone())
        for module in model.modules() if isinstance(model, nn.Module) else ():
            undo.callback(module._buffers.update, dict(module._buffers))  # It may assign new ones.
        args, kwargs = pytree.tree_map(fresh, (args, dict(kwargs)))
        results: list[Any] = []
        PyTree.of(model(*args, **kwargs), lambda x: isinstance(x, Tensor), results)
        return outputs, [_copy(x) if _is_plain(x) else None for x in results]


def _restore(buffer: Tensor, before: Tensor) -> None:
    if _is_plain(buffer) and not torch.equal(buffer, before):
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.copy_(before)


def weights_of(model: Any) -> Arrays:
    """Not copies."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module):
        return {}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: to_numpy(x) for name, x in named if _is_plain(x)}
