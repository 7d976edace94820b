"""Runs the model in PyTorch, to learn what its trace does not show. It leaves the model as it was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.runtime.pytorch.eager_graph import EagerGraph

# Whether these give a view or a copy, or what they give, depends on the strides.
_STRIDE_READERS = frozenset(["contiguous", "reshape", "reshape_as", "flatten", "ravel", "is_contiguous", "stride"])


@dataclass(frozen=True)
class Probe:
    """`examples` are the args and kwargs, and `fakes` are their leaves as they were traced."""

    module: nn.Module
    examples: tuple[Any, Any]
    fakes: Sequence[Any]
    parameters: Parameters
    roles: Roles
    replay: EagerGraph

    def agrees_at(self, sizes: Mapping[Any, Any]) -> bool:
        """Whether the model and its graph give the same at these sizes, on ordinary values and on extreme ones."""
        leaves, structure = pytree.tree_flatten(self.examples)
        weights = {self.roles.names[node]: x for node, x in self.roles.weights.items()}

        def traced(*args: Any, **kwargs: Any) -> Any:
            return self.replay(self.parameters.take(args, kwargs), weights)

        for extreme in (False, True):
            try:
                varied = [_varied(_cut(x, fake, sizes), extreme) for x, fake in zip(leaves, self.fakes, strict=True)]
                eager, ours = (
                    self._run(run, pytree.tree_unflatten(varied, structure)) for run in (self.module, traced)
                )
            except Exception:
                return extreme  # Extreme values may be invalid at any size.
            if len(eager) != len(ours) or not all(map(_close, eager, ours)):
                return False
        return True

    def inputs_whose_strides_matter(self) -> frozenset[str]:
        """With other strides, a write that reaches one of these in the trace might land on a copy."""
        found: set[str] = set()

        def watched(*args: Any, **kwargs: Any) -> Any:
            inputs = zip(self.parameters.take(args, kwargs), self.roles.arguments, strict=True)
            written = {
                id(x.untyped_storage()): self.roles.names[node] for x, node in inputs if node in self.roles.updates
            }
            with _StrideWatcher(written, found):
                return self.module(*args, **kwargs)

        try:
            self._run(watched, self.examples)
        except Exception:  # The example's values need not be valid. Then assume the worst.
            return frozenset(self.roles.names[node] for node in self.roles.updates)
        return frozenset(found)

    def _run(self, function: Callable[..., Any], arguments: tuple[Any, Any]) -> list[Tensor]:
        """The tensors of the result, and of the arguments and the state afterwards."""
        state = [x for node, x in self.roles.weights.items() if node in self.roles.updates]
        slots = [(held, dict(held)) for module in self.module.modules() for held in (module._buffers, vars(module))]
        with torch.no_grad(), torch.random.fork_rng([]):
            (args, kwargs), saved = pytree.tree_map_only(Tensor, Tensor.clone, (arguments, state))
            found: list[Tensor] = []
            try:
                PyTree.of((function(*args, **kwargs), args, kwargs, state), torch.is_tensor, found)
                return [x.clone() for x in found]
            finally:
                for held, before in slots:
                    held.clear()
                    held.update(before)
                for x, old in zip(state, saved, strict=True):
                    x.data.copy_(old)


class _StrideWatcher(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str], found: set[str]) -> None:
        super().__init__()
        self.names, self.found = names, found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = getattr(func, "__name__", "") in _STRIDE_READERS and args and args[0].layout is torch.strided
        if reads and (name := self.names.get(id(args[0].untyped_storage()))):
            self.found.add(name)
        return func(*args, **(kwargs or {}))


def _cut(x: Any, fake: Any, sizes: Mapping[Any, Any]) -> Any:
    def value(size: Any) -> int:
        return int(size.node.expr.xreplace(sizes) if isinstance(size, torch.SymInt) else size)

    if isinstance(x, Tensor):
        return x[tuple(slice(value(size)) for size in fake.shape)].contiguous()
    return value(fake) if isinstance(fake, torch.SymInt) else x


def _varied(x: Any, extreme: bool) -> Any:
    """An example of zeros, or a mask of ones, would let different formulas agree."""
    if not isinstance(x, Tensor):
        return x
    if not x.is_floating_point():
        return (~x if x.dtype is torch.bool else torch.zeros_like(x)) if extreme else x
    noise = torch.rand(x.shape, dtype=x.dtype, generator=torch.Generator())
    return (noise - 0.5) * 1000 if extreme else x + noise / 8


def _close(x: Tensor, y: Tensor) -> bool:
    tolerance = torch.finfo(x.dtype).eps ** 0.5 if x.is_floating_point() else 0
    return (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, tolerance, tolerance, equal_nan=True)
