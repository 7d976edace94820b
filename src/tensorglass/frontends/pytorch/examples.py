"""Checks the user's example arguments, and puts them and the model in the form that `torch.export` takes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tensorglass.errors import InputError
from tensorglass.program.constants import named_constant
from tensorglass.runtime.pytorch.tensors import from_numpy


def copy_examples(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the example's args and kwargs, with each tensor or array replaced by a fresh, row-major tensor.

    Tracing then assumes nothing of their strides or of which share memory.
    """
    if isinstance(args, Tensor | np.ndarray):
        args = (args,)
    elif args is None:
        args = ()
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        wrong = args if isinstance(kwargs, Mapping | None) else kwargs
        raise InputError(
            f"The example should be a tuple of arguments and a dict of keyword arguments, not a {type(wrong).__name__}."
        )
    with torch.inference_mode(False):
        examples = (tuple(args), dict(kwargs or {}))
        copies: tuple[tuple[Any, ...], dict[str, Any]] = pytree.tree_map_with_path(_copy_leaf, examples)
    return copies


def _copy_leaf(path: Any, x: Any) -> Any:
    """Copy one leaf of the example if it is a tensor or an array. `path` is its pytree key path, for errors."""
    if isinstance(x, Mapping):  # One that PyTorch doesn't know, such as a tokenizer's result.
        return pytree.tree_map_with_path(_copy_leaf, dict(x))
    if isinstance(x, np.ndarray):
        x = from_numpy(x.astype(x.dtype.newbyteorder("=")))
    if not isinstance(x, Tensor):
        return x
    if not (x.is_cpu or x.is_cuda):
        name = path
        if hasattr(path[0], "idx"):
            name = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:])
        raise InputError(
            f"The example {name} should be on the CPU or a GPU, but is on {x.device}. Move it with .cpu()."
        )
    if x.layout is not torch.strided:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def named_constants(examples: tuple[Any, Any]) -> dict[int, Any]:
    """Find the example's enum members, dtypes and devices, which export refuses, by their position among its leaves."""
    return {position: x for position, x in enumerate(pytree.tree_leaves(examples)) if named_constant(x)}


@contextmanager
def hiding_constants(
    module: nn.Module, examples: tuple[Any, Any], constants: Mapping[int, Any]
) -> Iterator[tuple[Any, Any]]:
    """Yield the example with None in place of `constants`, and have a call of `module` put them back."""
    if not constants:
        yield examples
        return

    def restore(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return _with_leaves((args, kwargs), constants)

    with module.register_forward_pre_hook(restore, with_kwargs=True, prepend=True):
        yield _with_leaves(examples, dict.fromkeys(constants))


def _with_leaves(arguments: tuple[Any, Any], replacements: Mapping[int, Any]) -> tuple[Any, Any]:
    leaves, structure = pytree.tree_flatten(arguments)
    args, kwargs = pytree.tree_unflatten([replacements.get(n, x) for n, x in enumerate(leaves)], structure)
    return args, kwargs


def positional_names(forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Name the parameters that `forward` takes by position. Raises `InputError` if the example does not fit them."""
    try:
        signature = inspect.signature(forward)
    except ValueError:  # A built-in function.
        return []
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"The example does not fit the model's parameters ({names}): {error}.") from None
    return [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def as_module(function: Callable[..., Any], arg_count: int) -> nn.Module:
    """Wrap a function in a module whose `forward` has the same signature.

    A built-in function has no signature, so it gets one with `arg_count` positional parameters.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Export reads the signature to match dynamic_shapes with the arguments.
    try:
        signature = inspect.signature(function)
    except ValueError:
        positional = [inspect.Parameter(f"arg{n}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in range(arg_count)]
        signature = inspect.Signature([*positional, inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)])
    vars(forward)["__signature__"] = signature
    module = nn.Module()
    module.forward = forward
    return module
