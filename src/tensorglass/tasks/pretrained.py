"""Opens a Transformers model as float32 on the CPU, without reading or copying its matrices. This needs PyTorch.

Transformers' own loader runs, with all its renaming, fusing and tying of weights. But the casts and concatenations that
it asks for are put off, so each matrix ends up as a `LazyTensor` over the mapped checkpoint.
"""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tensorglass.errors import CaptureError
from tensorglass.system.locks import Lock
from tensorglass.tasks.pretrained_errors import check_loaded_keys, explaining_failures
from tensorglass.weights.lazy import SLAB_ELEMENTS, STORED_DTYPES, LazyTensor

aten = torch.ops.aten

# Transformers otherwise converts weights in threads of its own, which a dispatch mode does not reach.
_LOAD_IN_THIS_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
_COPYING_OPERATORS = (aten.cat.default, aten.stack.default, aten.clone.default)
_environment = Lock()


def load_pretrained(
    auto_class: Any, name: str, purpose: str, *, optional: tuple[str, ...] = (), **settings: Any
) -> Any:
    """Open a model from the Hugging Face hub or a folder with `auto_class`, and refuse one that is not whole.

    Args:
        purpose: What an error says that the model was to be, such as "a causal language model".
        optional: The prefixes of weights that the checkpoint may lack, since they will not be used.
        settings: Keywords for `from_pretrained`, such as `revision`.
    """
    deferring = _Deferring()  # type: ignore[no-untyped-call]
    with explaining_failures(name, purpose), _loading_in_this_thread(), torch.inference_mode(False), deferring:
        model, loading_info = auto_class.from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they are listed, and our error can name them.
            trust_remote_code=False,  # Left unset, this makes Transformers ask on standard input.
            **settings,
        )
    check_loaded_keys(name, purpose, loading_info, optional)
    _make_only_matrices_lazy(model)
    return model


def in_float32(model: nn.Module) -> Any:
    """Give `model` if it is float32 on the CPU, and otherwise such a copy whose matrices are lazy views of its own."""
    if all(x.dtype is torch.float32 and x.is_cpu for x in model.parameters()):
        return model
    replacements: dict[int, Any] = {}
    with torch.inference_mode(False):
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise CaptureError(f"The weight '{name}' is on the meta device. Pass the model's name or folder.")
            if _can_be_lazy(parameter):
                replacements[id(parameter)] = _lazy_parameter(parameter)
        converted = copy.deepcopy(model, replacements).to("cpu", torch.float32)
    _make_only_matrices_lazy(converted)
    return converted


def _can_be_lazy(x: Tensor) -> bool:
    """Tell whether `x` is a plain matrix, or a stack of them. Vectors are too small to matter."""
    return type(x) in (Tensor, nn.Parameter) and x.dim() > 1 and x.dtype in STORED_DTYPES and not x.is_meta


def _lazy_parameter(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(LazyTensor(parameter.detach()), parameter.requires_grad)


def _make_only_matrices_lazy(model: nn.Module) -> None:
    """Wrap the matrices that needed no conversion, so that all are read alike, and give the buffers real values.

    The model's own parameters get real values too. A step that wraps the model's children leaves those unregistered,
    and `torch.export` takes only an ordinary tensor as a constant.
    """
    parameters = list(model.parameters())  # While this holds them, their ids are not reused.
    with torch.inference_mode(False):
        new = {id(x): _lazy_parameter(x) for x in parameters if _can_be_lazy(x)}
        for x in model.parameters(recurse=False):
            new[id(x)] = nn.Parameter(x.materialize(), x.requires_grad) if isinstance(x, LazyTensor) else x
        for module in model.modules():
            module._parameters.update({name: new[id(x)] for name, x in module._parameters.items() if id(x) in new})
            module._buffers.update(tree_map_only(LazyTensor, LazyTensor.writable, module._buffers))


@contextlib.contextmanager
def _loading_in_this_thread() -> Iterator[None]:
    with _environment.held:
        before = os.environ.get(_LOAD_IN_THIS_THREAD)
        os.environ[_LOAD_IN_THIS_THREAD] = "1"
        try:
            yield
        finally:
            del os.environ[_LOAD_IN_THIS_THREAD]
            if before is not None:
                os.environ[_LOAD_IN_THIS_THREAD] = before


class _Deferring(TorchDispatchMode):
    """A mode in which a checkpoint's matrix becomes lazy where it would be widened or copied."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._to_copy.default and _is_widening(*args, **kwargs):
            return LazyTensor(args[0])
        if op in _COPYING_OPERATORS:
            args = tree_map_only(Tensor, lambda x: LazyTensor(x, x.stride()) if _is_mapped_matrix(x) else x, args)
        if op in (aten.normal_.default, aten.uniform_.default) and _is_large_parameter(args[0]):
            # Only a weight that is missing or has a wrong shape is initialized. That may be every one of a large model.
            return args[0]
        return op(*args, **kwargs)


def _is_widening(x: Tensor, dtype: Any = None, device: Any = None, **_: Any) -> bool:
    stays_on_cpu = x.is_cpu and device in (None, x.device)
    return _can_be_lazy(x) and stays_on_cpu and dtype is torch.float32 and x.dtype is not torch.float32


def _is_mapped_matrix(x: Tensor) -> bool:
    """Tell whether `x` is a float32 matrix in a mapped file. Memory that PyTorch allocates is resizable."""
    return _can_be_lazy(x) and x.dtype is torch.float32 and not x.untyped_storage().resizable()


def _is_large_parameter(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) and x.numel() > SLAB_ELEMENTS
