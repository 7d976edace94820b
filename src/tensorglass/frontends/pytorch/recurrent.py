"""Lets export trace a recurrent layer whole: walking through its steps would fix the sequence's length."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._export.utils import _is_preservable_cia_op
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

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


class RecurrentCasts(TorchFunctionMode):
    """A mode that traces a recurrent operator under autocast as one on operands of its output's type.

    Autocast has no rule for these operators, only for those that they call in eager mode, which a trace never reaches.
    """

    def __init__(self) -> None:
        super().__init__()
        self.functions = {getattr(torch, name) for name in CELLS}
        # Export turns these libraries off, and the result's type depends on whether one of them runs the layer.
        libraries: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)
        self.libraries = {library: library.enabled for library in libraries}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_padded_layer = func in self.functions and not kwargs and isinstance(args[3], bool)
        if not is_padded_layer or not torch.is_autocast_enabled(args[0].device.type):
            return func(*args, **(kwargs or {}))
        dtypes = self._eager_dtypes(func, *args)
        results = func(*pytree.tree_map_only(Tensor, lambda x: _cast(x, dtypes[0]), args))
        return tuple(map(_cast, results, dtypes))

    def _eager_dtypes(self, func: Any, x: Tensor, initial: Any, parameters: Any, *settings: Any) -> list[torch.dtype]:
        """Find the types of the results by running the layer for one step, on zeros."""

        def zeros(like: Tensor, *shape: Any) -> Tensor:
            return torch.zeros([*map(int, shape)], dtype=like.dtype, device=like.device)

        with ExitStack() as eager:
            eager.enter_context(torch._C.DisableTorchFunction())
            eager.enter_context(_disable_current_modes())
            eager.enter_context(no_python_dispatcher())
            eager.enter_context(torch.random.fork_rng([]))
            for library, enabled in self.libraries.items():
                flags_before = library.set_flags(enabled)
                eager.callback(library.set_flags, *flags_before)
            states = pytree.tree_map(lambda state: zeros(state, state.shape[0], 1, state.shape[2]), initial)
            weights = [zeros(weight, *weight.shape) for weight in parameters]
            return [result.dtype for result in func(zeros(x, 1, 1, x.shape[2]), states, weights, *settings)]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)
