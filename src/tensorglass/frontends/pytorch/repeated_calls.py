"""Traces a call that is like an earlier one without running it on fake tensors.

PyTorch finds the shape of a result by decomposing the operator in Python, which takes a millisecond or more for a
norm. A model's layers repeat, so most calls can take the type and strides of an earlier result.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_aggregate

aten = torch.ops.aten

# Besides the pointwise ones, the common operators whose result is a new tensor, laid out by its arguments' layouts.
_LAYERS = frozenset(
    [
        aten.batch_norm.default,
        aten.bmm.default,
        aten.cat.default,
        aten.conv1d.default,
        aten.conv2d.default,
        aten.conv3d.default,
        aten.group_norm.default,
        aten.layer_norm.default,
        aten.linear.default,
        aten.matmul.default,
        aten.mean.dim,
        aten.pad.default,
        aten.rms_norm.default,
        aten.scaled_dot_product_attention.default,
        aten.softmax.int,
    ]
)
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.memory_format)
_BATCH_NORM_TRAINS = 5  # The position of that argument.


class _Result(NamedTuple):
    """What a call gave. With no `layout`, its shape and strides are those of the first argument."""

    dtype: torch.dtype
    layout: tuple[torch.Size, tuple[int, ...]] | None


class _NotPlainError(Exception):
    """An argument is not a static fake tensor that the tracer follows, nor a literal."""


class RepeatedCalls:
    """Stands in for `proxy_call`, through which the tracer adds each call to its graph, and falls back to it."""

    def __init__(self, proxy_call: Callable[..., Any]) -> None:
        self._proxy_call = proxy_call
        self._results: dict[Hashable, _Result] = {}

    def __call__(self, mode: Any, op: OpOverload, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        if not (pre_dispatch and _gives_new_tensor(op, args) and _is_plain_context()):
            return self._proxy_call(mode, op, pre_dispatch, args, kwargs)
        with torch._C.DisableTorchFunction():
            call = _Call.of(mode.tracer, op, args, kwargs)
            if call and call.key in self._results:
                return call.trace(self._results[call.key])
        result = self._proxy_call(mode, op, pre_dispatch, args, kwargs)
        with torch._C.DisableTorchFunction():
            if call and (described := call.describe(result)):
                self._results[call.key] = described
        return result


def _gives_new_tensor(op: OpOverload, args: Any) -> bool:
    """Whether a call has no effect but its result, whose layout depends on no element's value."""
    if op is aten.batch_norm.default:
        return args[_BATCH_NORM_TRAINS] is False
    if op in _LAYERS:
        return True
    is_pointwise = op.namespace == "aten" and torch.Tag.pointwise in op.tags
    return is_pointwise and not op._schema.is_mutable and not op.is_view


def _is_plain_context() -> bool:
    """Whether nothing but fake mode would see a call: no autograd, autocast, function transform or other mode."""
    return not (
        torch.is_grad_enabled()
        or torch.is_inference_mode_enabled()
        or forward_ad._current_level >= 0
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() != 1
    )


class _Call:
    """A call on plain arguments. Its `key` holds all that decides the type and the layout of its result."""

    def __init__(self, tracer: Any, op: OpOverload, args: Any, kwargs: Any) -> None:
        self._tracer = tracer
        self._op = op
        self._tensors: list[FakeTensor] = []
        self._proxies: Any = map_aggregate((args, kwargs), self._proxy)
        if not self._tensors:
            raise _NotPlainError
        # Such a call's sizes are left out of its key, so that it matches the layers of all other widths.
        self._keeps_layout = self._is_elementwise(args)
        # Attention's strides depend on the kernel that PyTorch picks.
        settings = (torch.get_default_dtype(), torch._C._get_flash_sdp_enabled())
        self.key = (op, settings, self._keeps_layout, self._key_of(args), self._key_of(list(kwargs.items())))

    @classmethod
    def of(cls, tracer: Any, op: OpOverload, args: Any, kwargs: Any) -> "_Call | None":
        """Describe a call, or return None if an argument is not plain."""
        try:
            return cls(tracer, op, args, kwargs)
        except _NotPlainError:
            return None

    def _proxy(self, x: Any) -> Any:
        """Give what stands for an argument in the graph."""
        if type(x) in _LITERALS:
            return x
        slot = proxy_tensor.get_proxy_slot(x, self._tracer, None) if _is_static_fake(x) else None
        if slot is None or slot.constant is not None:
            raise _NotPlainError
        self._tensors.append(x)
        return slot.proxy

    def _is_elementwise(self, args: Any) -> bool:
        """Whether the tensors are row-major and need no broadcasting, but for a batch norm's vectors of channels."""
        first, *others = self._tensors
        if first is not args[0] or first.numel() == 0 or not all(map(_is_row_major, self._tensors)):
            return False
        if self._op is aten.clone.default:  # It may be given another memory format.
            return False
        if self._op is aten.batch_norm.default:
            return first.dim() > 1 and all(x.shape == first.shape[1:2] for x in others)
        return self._op not in _LAYERS and all(x.shape == first.shape for x in others)

    def _key_of(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(map(self._key_of, x))
        if not isinstance(x, FakeTensor):
            return type(x), x
        layout = x.dim() if self._keeps_layout else (x.shape, x.stride())
        return x.fake_mode, x.dtype, x.fake_device, _dispatch_keys(x), layout

    def describe(self, result: Any) -> _Result | None:
        """Describe the call's result, or return None if a new tensor made from that would differ from it."""
        if not _is_static_fake(result) or result.requires_grad:
            return None
        storage = result.untyped_storage()
        if any(x.untyped_storage() is storage for x in self._tensors):
            return None
        described = _Result(result.dtype, None if self._keeps_layout else (result.shape, result.stride()))
        return described if _traits(self._new_tensor(described)) == _traits(result) else None

    def trace(self, described: _Result) -> FakeTensor:
        """Add the call to the graph, and return a result like the one `described`."""
        name = self._tracer.graph._target_to_str(self._op.overloadpacket.__name__)
        args, kwargs = self._proxies
        proxy = self._tracer.create_proxy("call_function", self._op, args, kwargs, name=name)
        result = self._new_tensor(described)
        proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=self._tracer)
        return result

    def _new_tensor(self, described: _Result) -> FakeTensor:
        first = self._tensors[0]
        shape, strides = described.layout or (first.shape, first.stride())
        with no_python_dispatcher(), in_kernel_invocation_manager(first.fake_mode):
            empty = torch.empty_strided(shape, strides, dtype=described.dtype, device="meta")
        return FakeTensor(first.fake_mode, empty, first.fake_device)


def _is_static_fake(x: Any) -> bool:
    """Whether `x` is a dense fake tensor with no symbolic size, and whose value fake mode does not know."""
    if type(x) is not FakeTensor or x.constant is not None:
        return False
    return x.layout is torch.strided and not x.is_nested and not x._has_symbolic_sizes_strides


def _is_row_major(x: Tensor) -> bool:
    """Whether `x` has the very strides of a new tensor, on its axes of size 1 too."""
    return x.stride() == make_contiguous_strides_for(x.shape)


def _dispatch_keys(x: Tensor) -> int:
    """Give the bits that say, among other things, whether `x` is lazily negated or conjugated."""
    return torch._C._dispatch_keys(x).raw_repr()


def _traits(x: FakeTensor) -> tuple[Any, ...]:
    """List what tracing can tell of a tensor, apart from its type."""
    return x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes(), x.fake_device, _dispatch_keys(x)
