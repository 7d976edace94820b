"""Runs the model in eager mode, to learn what its trace does not show. It leaves the model as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensorglass.frontends.pytorch.in_place import size_at
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sandbox import Sandbox
from tensorglass.frontends.pytorch.sources import tensors_in
from tensorglass.frontends.pytorch.state import StateSlot
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.runtime.pytorch.eager_graph import EagerGraph

# Whether these give a view or a copy, or what they give, depends on the strides.
_STRIDE_READERS = frozenset(["contiguous", "reshape", "reshape_as", "flatten", "ravel", "is_contiguous", "stride"])
_BAG_OPERATORS = (
    torch.ops.aten.embedding_bag,
    torch.ops.aten._embedding_bag,
    torch.ops.aten._embedding_bag_forward_only,
)


@dataclass(frozen=True, kw_only=True)
class EagerProbe:
    """A model with its example and its traced graph, for experiments that run them in PyTorch."""

    sandbox: Sandbox
    # The state that the model keeps elsewhere than in buffers that it writes to.
    slots: Sequence[StateSlot]
    # The example's args and kwargs, and their leaves as they were traced.
    examples: tuple[Any, Any]
    fakes: Sequence[Any]
    parameters: Parameters
    roles: Roles
    eager_graph: EagerGraph

    @contextmanager
    def running(self) -> Iterator["RunningGraph"]:
        """Open a run of `sandbox.model` or of the graph, which is yielded. Nothing that either does outlasts it."""
        roles = self.roles
        written = [x for node, x in roles.weights.items() if node in roles.updates]
        for slot in self.slots:
            with suppress(KeyError):
                written += tensors_in(self.sandbox.read(slot.path))
        with torch.no_grad(), torch.random.fork_rng([]), self.sandbox.running(written) as own:
            yield RunningGraph(self, own)

    def agrees_at(self, sizes: Mapping[Any, Any]) -> bool:
        """Whether the model and its graph give the same results at these sizes, on ordinary and on extreme values."""
        leaves, structure = pytree.tree_flatten(self.examples)
        for extreme in (False, True):
            try:
                shrunk = [_shrink(x, fake, sizes) for x, fake in zip(leaves, self.fakes, strict=True)]
                arguments = pytree.tree_unflatten([_perturb(x, extreme) for x in shrunk], structure)
                with self.running() as graph, self._valid_bags():
                    expected = tensors_of_call(self.sandbox.model, arguments) + graph.buffers()
                    expected += tensors_in([self.sandbox.read(slot.path) for slot in self.slots])
                with self.running() as graph, self._valid_bags():
                    actual = tensors_of_call(graph, arguments) + graph.buffers() + graph.slot_values()
            except Exception:
                # Extreme values may be invalid at any size, so only a failure on ordinary ones counts.
                return extreme
            if not all_close(expected, actual):
                return False
        return True

    def _valid_bags(self) -> AbstractContextManager[Any]:
        """Give a context in which shrunk embedding bags stay valid. Most models have none, and so need no mode."""
        has_bags = any("embedding_bag" in str(node.target) for node in self.eager_graph.module.graph.nodes)
        return _BagRepairer() if has_bags else nullcontext()  # type: ignore[no-untyped-call]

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
                return self.sandbox.model(*args, **kwargs)

        try:
            with self.running():
                tensors_of_call(run_watched, self.examples)
        except Exception:  # The example's values need not be valid. Then assume the worst.
            return frozenset(self.roles.names[node] for node in self.roles.updates)
        return frozenset(found)


class RunningGraph:
    """The traced graph as a function of the model's arguments. `own` gives this run's tensor for a weight."""

    def __init__(self, probe: EagerProbe, own: Callable[[Tensor], Tensor]) -> None:
        self._probe = probe
        self._own = own
        self._initial = tensors_in([slot.initial for slot in probe.slots])
        self._weights = {probe.roles.names[node]: own(x) for node, x in probe.roles.weights.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._probe.eager_graph(self._probe.parameters.take(args, kwargs), self._weights)

    def buffers(self) -> list[Tensor]:
        """List the model's own buffers that it writes to, as they are now."""
        roles = self._probe.roles
        written = [x for node, x in roles.weights.items() if node in roles.updates]
        return [self._own(x) for x in written if not any(x is initial for initial in self._initial)]

    def slot_values(self) -> list[Tensor]:
        """List the tensors that stand for the slots' contents, as they are now."""
        return list(map(self._own, self._initial))


def tensors_of_call(function: Callable[..., Any], arguments: tuple[Any, Any]) -> list[Tensor]:
    """Call `function` on a copy of `(args, kwargs)`. Returns copies of the result's tensors, and of the arguments."""
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
    tensors: list[Tensor] = []
    PyTree.of((function(*args, **kwargs), args, kwargs), torch.is_tensor, tensors)
    return [x.clone() for x in tensors]


def all_close(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> bool:
    return len(expected) == len(actual) and all(map(_close, expected, actual))


class _BagRepairer(TorchDispatchMode):
    """A mode that makes the indices and the offsets of an `embedding_bag` fit each other again, after one was shrunk.

    PyTorch raises for an offset past the last index, and writes out of bounds for indices that are in no bag.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) not in _BAG_OPERATORS:
            return func(*args, **(kwargs or {}))
        named = dict(zip((x.name for x in func._schema.arguments), args, strict=False))
        bag_count = len(named["offsets"]) - named.get("include_last_offset", False)
        for name in ("indices", "per_sample_weights"):
            if bag_count <= 0 and named.get(name) is not None:
                named[name] = named[name][:0]
        named["offsets"] = named["offsets"].clamp_max(named["indices"].numel())
        return func(*named.values(), **(kwargs or {}))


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
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:  # These can't be compared.
        return x.dtype is y.dtype
    tolerance = torch.finfo(x.dtype).eps ** 0.5 if x.is_floating_point() else 0
    return (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, tolerance, tolerance, equal_nan=True)
