"""A weight that looks like a float32 tensor to PyTorch, and leaves its elements where they are. This needs PyTorch.

They may be in a mapped checkpoint or in another model, in 16 bits, and in several pieces. Tracing sees only the shape.
In eager mode, views and concatenations copy nothing, a matmul widens a few columns at a time, and a lookup widens the
rows that it finds. Any other operator gets a float32 copy for the length of its call.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import _maybe_get_opdef
from torch.utils._pytree import tree_map_only

from tensorglass.weights.concatenation import Concatenation, Stored, joined
from tensorglass.weights.sources import Box

aten = torch.ops.aten

# The types that float32 holds exactly.
STORED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# A matmul widens this many elements at a time, so that they are still in the cache when it reads them.
SLAB_ELEMENTS = 1 << 20

_is_sampling = contextvars.ContextVar("is_sampling", default=False)


class LazyTensor(Tensor):
    """A float32 tensor on the CPU whose values are those of `stored`. A write goes to a copy, and never to that."""

    stored: Stored
    # For a view: the tensor that it is a view of, and the function that takes it from that one.
    origin: "tuple[LazyTensor, Callable[[Tensor], Tensor]] | None"
    # Whether `stored` is this tensor's own float32 copy, which a write has made.
    is_written: bool

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Stored, strides: Sequence[int] | None = None) -> "LazyTensor":
        tensor: LazyTensor = Tensor._make_wrapper_subclass(
            cls, tuple(stored.shape), strides, dtype=torch.float32, device=torch.device("cpu")
        )
        tensor.stored = stored
        tensor.origin = None
        tensor.is_written = False
        return tensor

    def __init__(self, stored: Stored, strides: Sequence[int] | None = None) -> None:
        """`__new__` has done everything."""

    def stored_part(self, box: Box) -> Tensor:
        """Read a part of the tensor, in the type in which it is stored."""
        part = self.stored
        for axis, (start, end) in enumerate(box):
            part = part.narrow(axis, start, end - start)
        return joined(part)

    def materialize(self) -> Tensor:
        """Give an ordinary tensor with the same values, which must not be written to."""
        return joined(self.stored).to("cpu", torch.float32)

    def writable(self) -> Tensor:
        """Give the ordinary tensor that holds the values from now on. A view shares it with its base."""
        if not self.is_written:
            if self.origin:
                base, take_view = self.origin
                self.stored = take_view(base.writable())
            else:
                self.stored = self.materialize().clone(memory_format=torch.contiguous_format)
            self.is_written = True
        return joined(self.stored)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        stored = value.stored if isinstance(value, LazyTensor) else value.detach()
        Tensor.data.__set__(self, LazyTensor(stored))  # type: ignore[attr-defined]
        self.stored = stored
        self.origin = None
        self.is_written = False

    def tolist(self) -> list[Any]:
        return self.materialize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().clone().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            return _write(op, args, kwargs)
        result = _RULES[op](op, *args, **kwargs) if op in _RULES else op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if definition := _maybe_get_opdef(op):  # It is written in Python, so each operator in it comes here.
            return definition._init_fn(*args, **kwargs)
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs))
        return op(*args, **kwargs)


@contextlib.contextmanager
def sampling_columns(is_on: bool = True) -> Iterator[None]:
    """In a `with` block, have each matmul read only the first slab of a lazy weight's columns, and repeat its result.

    The model then has other weights, but the same architecture. That serves a run whose values don't matter.
    """
    token = _is_sampling.set(is_on)
    try:
        yield
    finally:
        _is_sampling.reset(token)


def _write(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that writes to some of its arguments."""
    names = [argument.name for argument in op._schema.arguments]
    written = {x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write}

    def unwrap(name: str, value: Any) -> Any:
        return tree_map_only(LazyTensor, LazyTensor.writable if name in written else LazyTensor.materialize, value)

    result = op(*map(unwrap, names, args), **{name: unwrap(name, value) for name, value in kwargs.items()})
    return args[0] if names[0] in written and isinstance(result, Tensor) else result


def _on_meta(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator on shapes and strides alone. It raises as it would for real tensors."""

    def meta(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    return op(*tree_map_only(Tensor, meta, args), **kwargs)


def _view(op: Any, x: LazyTensor, *args: Any, **kwargs: Any) -> LazyTensor:
    """Take a view of the stored elements."""
    like = _on_meta(op, x, *args, **kwargs)
    with torch.inference_mode(x.is_inference()):  # A view is an inference tensor only if its base is.
        view = LazyTensor(_stored_view(op, x.stored, like, *args, **kwargs), like.stride())
    view.is_written = x.is_written
    view.origin = (x, lambda base: op(base, *args, **kwargs))
    return view


def _stored_view(op: Any, stored: Stored, like: Tensor, *args: Any, **kwargs: Any) -> Stored:
    """Apply a view, whose result is `like`. The few that a concatenation or these strides don't allow make a copy."""
    rank = len(stored.shape)
    if op in (aten.detach.default, aten.alias.default):
        return stored
    if op in (aten.view.default, aten._unsafe_view.default):
        return stored if like.shape == stored.shape else joined(stored).reshape(like.shape)
    if isinstance(stored, Concatenation):
        if op in (aten.t.default, aten.transpose.int, aten.permute.default):
            # Each axis is marked with its number, as its stride.
            marked = torch.empty_strided([2] * rank, list(range(rank)), device="meta")
            return stored.permute(op(marked, *args, **kwargs).stride())
        if op is aten.select.int:
            axis, position = args
            return stored.select(axis % rank, position % stored.shape[axis])
        if op is aten.slice.Tensor:
            defaults: tuple[Any, ...] = (0, None, None, 1)
            axis, start, end, step = args + defaults[len(args) :]
            if step == 1:
                first = range(stored.shape[axis])[start:end].start
                return stored.narrow(axis % rank, first, like.shape[axis])
    result: Tensor = op(joined(stored), *args, **kwargs)
    return result


def _unbind(op: Any, x: LazyTensor, axis: int = 0) -> list[Tensor]:
    return [aten.select.int(x, axis, position) for position in range(x.shape[axis])]


def _split(op: Any, x: LazyTensor, sizes: Any, axis: int = 0) -> list[Tensor]:
    ends = itertools.accumulate(piece.shape[axis] for piece in _on_meta(op, x, sizes, axis))
    return [aten.slice.Tensor(x, axis, start, end) for start, end in itertools.pairwise([0, *ends])]


def _copy(op: Any, x: LazyTensor, **settings: Any) -> Any:
    """Copy a tensor that stays float32 on the CPU, by sharing elements that nothing writes to."""
    device = settings.pop("device", None) or x.device
    if x.is_written or settings.get("dtype") not in (None, torch.float32) or device != x.device:
        return NotImplemented
    return LazyTensor(x.stored, _on_meta(op, x, **settings).stride())


def _concatenate(op: Any, tensors: Sequence[Tensor], axis: int = 0) -> Any:
    pieces = [x.stored for x in tensors if isinstance(x, LazyTensor) and not x.is_written and x.numel()]
    if len(pieces) < len(tensors):
        return NotImplemented
    axis %= _on_meta(op, tensors, axis).dim()
    if op is aten.stack.default:
        pieces = [piece.unsqueeze(axis) for piece in pieces]
    return LazyTensor(Concatenation(tuple(pieces), axis))


def _look_up(op: Any, table: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Pick elements in the type in which they are stored, and widen only those."""
    if not (isinstance(table, LazyTensor) and isinstance(table.stored, Tensor)):
        return NotImplemented
    args = tree_map_only(Tensor, lambda x: x.to(table.stored.device), args)  # type: ignore[union-attr]
    return op(table.stored, *args, **kwargs).to("cpu", torch.float32)


def _matmul(op: Any, x: Tensor, weight: Tensor) -> Any:
    """Multiply by a lazy matrix, a slab of columns at a time."""
    if not isinstance(weight, LazyTensor) or isinstance(x, LazyTensor) or not weight.numel():
        return NotImplemented
    k, columns = weight.shape
    if not len(x):  # No token chose this expert.
        return x.new_empty(0, columns)
    step = max(1, SLAB_ELEMENTS // k)
    slabs = (weight.stored_part(((0, k), (start, min(start + step, columns)))) for start in range(0, columns, step))
    products = (x @ slab.to("cpu", torch.float32) for slab in slabs)
    if _is_sampling.get():
        return next(products)[:, torch.arange(columns) % step]
    return torch.cat(list(products), 1)


def _matmul_and_add(op: Any, bias: Tensor, x: Tensor, weight: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = _matmul(op, x, weight) if beta == alpha == 1 else NotImplemented
    return product if product is NotImplemented else product + bias


def _grouped_matmul(op: Any, x: Tensor, weights: Tensor, offs: Tensor | None = None, *others: Any) -> Any:
    """Multiply each group of rows, which ends at its entry of `offs`, by its own expert. Rows after those are zeros."""
    if x.dim() != 2 or weights.dim() != 3 or offs is None or any(other is not None for other in others):
        return NotImplemented
    result = x.new_zeros(len(x), weights.shape[2])
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < end:
            result[start:end] = aten.mm.default(x[start:end], weights[expert])
    return result


_VIEWS = (
    aten.alias.default,
    aten.detach.default,
    aten.expand.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
    aten.view.default,
    aten._unsafe_view.default,
)
# The operators that need no float32 copy of the whole tensor. A rule may decline with `NotImplemented`.
_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_VIEWS, _view),
    aten.unbind.int: _unbind,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.cat.default: _concatenate,
    aten.stack.default: _concatenate,
    aten.embedding.default: _look_up,
    aten.index.Tensor: _look_up,
    aten.index_select.default: _look_up,
    aten.mm.default: _matmul,
    aten.addmm.default: _matmul_and_add,
    aten._grouped_mm.default: _grouped_matmul,
}
