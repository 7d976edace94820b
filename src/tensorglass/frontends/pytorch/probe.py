"""Runs the model in eager mode, to learn what its trace does not show. It leaves the model as it was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tensorglass.frontends.pytorch.in_place import size_at
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.runtime.pytorch.eager_graph import EagerGraph

# Whether these give a view or a copy, or what they give, depends on the strides.
_STRIDE_READERS = frozenset(["contiguous", "reshape", "reshape_as", "flatten", "ravel", "is_contiguous", "stride"])


@dataclass(frozen=True, kw_only=True)
class EagerProbe:
    """A model with its example and its traced graph, for experiments that run them in PyTorch."""

    module: nn.Module
    # The example's args and kwargs, and their leaves as they were traced.
    examples: tuple[Any, Any]
    fakes: Sequence[Any]
    parameters: Parameters
    roles: Roles
    eager_graph: EagerGraph

    def agrees_at(self, sizes: Mapping[Any, Any]) -> bool:
        """Whether the model and its graph give the same results at these sizes, on ordinary and on extreme values."""
        leaves, structure = pytree.tree_flatten(self.examples)
        weights = {self.roles.names[node]: x for node, x in self.roles.weights.items()}

        def run_graph(*args: Any, **kwargs: Any) -> Any:
            return self.eager_graph(self.parameters.take(args, kwargs), weights)

        for extreme in (False, True):
            try:
                shrunk = [_shrink(x, fake, sizes) for x, fake in zip(leaves, self.fakes, strict=True)]
                perturbed = [_perturb(x, extreme) for x in shrunk]
                expected = self._run(self.module, pytree.tree_unflatten(perturbed, structure))
                actual = self._run(run_graph, pytree.tree_unflatten(perturbed, structure))
            except Exception:
                # Extreme values may be invalid at any size, so only a failure on ordinary ones counts.
                return extreme
            if len(expected) != len(actual) or not all(map(_close, expected, actual)):
                return False
        return True

    def inputs_whose_strides_matter(self) -> frozenset[str]:
        """Name the mutated inputs on which the model calls something that depends on strides, such as `reshape`.

        With other strides, a write that reaches one of these in the trace might land on a copy.
        """
        found: set[str] = set()

        def run_watched(*args: Any, **kwargs: Any) -> Any:
            inputs = zip(self.parameters.take(args, kwargs), self.roles.arguments, strict=True)
            mutated = {
                id(x.untyped_storage()): self.roles.names[node] for x, node in inputs if node in self.roles.updates
            }
            with _StrideWatcher(mutated, found):
                return self.module(*args, **kwargs)

        try:
            self._run(run_watched, self.examples)
        except Exception:  # The example's values need not be valid. Then assume the worst.
            return frozenset(self.roles.names[node] for node in self.roles.updates)
        return frozenset(found)

    def _run(self, function: Callable[..., Any], arguments: tuple[Any, Any]) -> list[Tensor]:
        """Call `function` on a copy of the `(args, kwargs)`, and then restore the model's state and attributes.

        Returns the tensors of the result, and of the arguments and the state as the call left them.
        """
        state = [x for node, x in self.roles.weights.items() if node in self.roles.updates]
        namespaces = [namespace for module in self.module.modules() for namespace in (module._buffers, vars(module))]
        saved_namespaces = [dict(namespace) for namespace in namespaces]
        with torch.no_grad(), torch.random.fork_rng([]):
            (args, kwargs), saved_state = pytree.tree_map_only(Tensor, Tensor.clone, (arguments, state))
            tensors: list[Tensor] = []
            try:
                result = function(*args, **kwargs)
                PyTree.of((result, args, kwargs, state), torch.is_tensor, tensors)
                return [x.clone() for x in tensors]
            finally:
                for namespace, contents in zip(namespaces, saved_namespaces, strict=True):
                    namespace.clear()
                    namespace.update(contents)
                for x, old in zip(state, saved_state, strict=True):
                    x.data.copy_(old)


class _StrideWatcher(TorchFunctionMode):
    """A mode that adds an input's name to `found` when a stride-dependent function is called on it or a view of it.

    `names` has the inputs to watch, by the id of their storage.
    """

    def __init__(self, names: Mapping[int, str], found: set[str]) -> None:
        super().__init__()
        self.names = names
        self.found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _STRIDE_READERS and args and args[0].layout is torch.strided:
            name = self.names.get(id(args[0].untyped_storage()))
            if name:
                self.found.add(name)
        return func(*args, **(kwargs or {}))


def _shrink(x: Any, fake: Any, sizes: Mapping[Any, Any]) -> Any:
    """Slice an example tensor down to the shape that `fake` has at `sizes`. A symbolic integer gets its value there."""
    if isinstance(x, Tensor):
        return x[tuple(slice(size_at(size, sizes)) for size in fake.shape)].contiguous()
    return size_at(fake, sizes) if isinstance(fake, torch.SymInt) else x


def _perturb(x: Any, extreme: bool) -> Any:
    """Add noise to a float tensor. If `extreme`, use large values instead, and invert masks and zero integers.

    An example of zeros, or a mask of ones, would let different formulas agree.
    """
    if not isinstance(x, Tensor):
        return x
    if x.is_floating_point():
        noise = torch.rand(x.shape, dtype=x.dtype, generator=torch.Generator())
        return (noise - 0.5) * 1000 if extreme else x + noise / 8
    if not extreme:
        return x
    return ~x if x.dtype is torch.bool else torch.zeros_like(x)


def _close(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors have the same type, and values that agree to half the dtype's precision."""
    tolerance = torch.finfo(x.dtype).eps ** 0.5 if x.is_floating_point() else 0
    return (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, tolerance, tolerance, equal_nan=True)
