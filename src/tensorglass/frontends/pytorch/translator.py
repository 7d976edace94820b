"""Translates one ATen call to our IR: by its lowering, or else by decomposing it into calls that have one."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tensorglass.errors import InvalidGraph
from tensorglass.frontends.pytorch.assumptions import is_incidental
from tensorglass.frontends.pytorch.decompositions import DECOMPOSITIONS
from tensorglass.frontends.pytorch.lowerings import LATE_LOWERINGS, LOWERINGS, Lowering
from tensorglass.frontends.pytorch.sources import operator_name
from tensorglass.frontends.pytorch.storages import STORAGE_READERS, Storages
from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node
from tensorglass.program.formulas import Computed

# Prefixes of the operators whose decompositions in PyTorch are known to differ from eager mode, which is the oracle.
_INEXACT_DECOMPOSITIONS = ("upsample", "_upsample", "resize")
# Prefixes of the operators that only ask about a tensor's shape, strides or device.
_METADATA_QUERIES = ("sym_", "is_contiguous", "_assert_tensor_metadata")
MAX_DECOMPOSITION_DEPTH = 12


class Translator:
    """A translator of single ATen calls, which adds their nodes to the builder `g`.

    Its methods take a call's `(args, kwargs)` twice: as PyTorch's fake tensors in `fakes`, and as nodes in `values`.
    """

    def __init__(self, g: Lowering, symbols: Symbols, fake_mode: Any) -> None:
        self.g = g
        self.symbols = symbols
        self.fake_mode = fake_mode
        self.storages = Storages(g, symbols)
        self._decomposition_stack: list[OpOverload] = []

    def translate(self, op: OpOverload, fakes: Any, values: Any, result: Any, unused: Collection[int] = ()) -> Any:
        """Add the nodes that compute `op`, and return its node, or a list if it has several results.

        `result` is what the call gave on fake tensors, and the nodes get its types. The results whose positions are
        in `unused` need not be computed, and come back as None. Raises `Unsupported`.
        """
        has_many_results = isinstance(result, list | tuple)
        fake_results = list(result) if has_many_results else [result]
        if not all(isinstance(fake, Tensor) for n, fake in enumerate(fake_results) if n not in unused):
            raise Unsupported("there is no kernel for it" if result is None else "its result is read by Python")

        self.g.has_unbacked_result = isinstance(result, Tensor) and self.symbols.has_unbound_size(result)
        nodes: Sequence[Node | None] | None = None
        if str(op) in STORAGE_READERS:
            x, *arguments = _by_position(op, *values)
            nodes = [self.storages.as_strided(fakes[0][0], x, arguments)]
        elif str(op) in LATE_LOWERINGS and (late := LATE_LOWERINGS[str(op)](self.g, *_by_position(op, *values))):
            nodes = [late]
        elif str(op) in LOWERINGS:
            nodes = self._lower(op, fakes, values, fake_results)
        if nodes is None or any(node is None and n not in unused for n, node in enumerate(nodes)):
            nodes = self._decompose(op, fakes, values)

        checked = [
            None if n in unused else self._with_traced_type(node, fake)
            for n, (node, fake) in enumerate(zip(nodes, fake_results, strict=True))
        ]
        return checked if has_many_results else checked[0]

    def _with_traced_type(self, node: Node | None, fake: Tensor) -> Node:
        """Check a result's shape against its fake tensor's, cast it to that dtype, and register its storage."""
        self.symbols.bind(fake, node)
        expected = self.symbols.type(fake)
        if node is not None:
            node = self.g.conform(node, expected.shape)
        if node is None or node.shape != expected.shape:
            raise Unsupported(f"its shape {list(expected.shape)} can't be derived from its operands' shapes")
        node = self.g.cast(node, expected.dtype)
        self.storages.register(fake, node)
        return node

    def _lower(self, op: OpOverload, fakes: Any, values: Any, fake_results: list[Any]) -> Sequence[Node | None] | None:
        """Run the operator's lowering. Returns its results, or None if it leaves this case to the decomposition."""
        g = self.g
        g.results = [self.symbols.type(fake) for fake in fake_results]
        g.fakes = fakes[0]
        if all(0 in result.shape for result in g.results):
            return [g.full(result.shape, 0, result.dtype) for result in g.results]
        try:
            nodes = LOWERINGS[str(op)](g, *_by_position(op, *values))
        except InvalidGraph as error:
            raise Unsupported(f"there is no kernel for these operands: {error}") from None
        except TypeError:
            if any(isinstance(x, Computed) for x in tree_leaves(values)):
                raise Unsupported("one of its settings is computed from a dynamic size") from None
            raise
        return nodes if isinstance(nodes, list | None) else [nodes]

    def _decompose(self, op: OpOverload, fakes: Any, values: Any) -> Sequence[Node | None]:
        """Run the operator's decomposition on the fake tensors, and translate each call that it makes."""
        _reject_random_or_data_dependent(op)
        stack = self._decomposition_stack
        if stack:
            no_kernel = Unsupported(f"there is no kernel for {operator_name(op)}, which it needs")
        else:
            no_kernel = Unsupported("there is no kernel for it")
        decomposition = _decomposition_of(op)
        if decomposition is None or op in stack or len(stack) >= MAX_DECOMPOSITION_DEPTH:
            raise no_kernel

        pairs = zip(tree_leaves(fakes), tree_leaves(values), strict=True)
        operands = {id(fake): (fake, value) for fake, value in pairs if isinstance(fake, Tensor)}
        tracer = _DecompositionTracer(self, operands)
        guards = getattr(self.fake_mode.shape_env, "guards", [])
        guard_count = len(guards)
        fake_args, fake_kwargs = fakes
        stack.append(op)
        try:
            with torch.no_grad(), self.fake_mode, enable_python_dispatcher(), tracer:
                result = decomposition(*fake_args, **fake_kwargs)
        except Unsupported:
            raise
        except Exception as error:  # A decomposition may fail in any way on a case that it was not written for.
            raise no_kernel from error
        finally:
            stack.pop()

        if result is NotImplemented:
            raise no_kernel
        if not all(map(is_incidental, guards[guard_count:])):
            raise Unsupported("PyTorch's decomposition of it holds only for some sizes")
        fake_results = result if isinstance(result, list | tuple) else [result]
        return [tracer.value_of(fake) for fake in fake_results]


def is_metadata_query(op: OpOverload) -> bool:
    """Whether `op` only asks about a tensor's shape, strides or device."""
    return op.namespace == "prim" or op.__name__.startswith(_METADATA_QUERIES)


def _reject_random_or_data_dependent(op: OpOverload) -> None:
    """Raise `Unsupported` if `op` is tagged as random or as having a data-dependent shape.

    A composite operator, or one that we decompose, may be neither in the case at hand, so its parts decide.
    """
    if str(op) in DECOMPOSITIONS or op._can_decompose():
        return
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Unsupported("it draws random numbers")
    if torch.Tag.dynamic_output_shape in op.tags:
        raise Unsupported("its result's size depends on the data")


def _by_position(op: OpOverload, args: Sequence[Any], kwargs: Any) -> list[Any]:
    """List all of a call's arguments in the schema's order, with defaults for those that it leaves out."""
    remaining = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in remaining)]


def _decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Find our decomposition of `op`, or else PyTorch's unless it is known to be inexact."""
    if str(op) in DECOMPOSITIONS:
        return lambda *args, **kwargs: DECOMPOSITIONS[str(op)](*_by_position(op, args, kwargs))
    if op.__name__.startswith(_INEXACT_DECOMPOSITIONS):
        return None
    if op._can_decompose():
        return op.decompose
    return torch._decomp.decomposition_table.get(op)


class _DecompositionTracer(TorchDispatchMode):
    """A dispatch mode that translates each call as a decomposition makes it, so that nothing is traced twice."""

    def __init__(self, translator: Translator, operands: dict[int, tuple[Tensor, Node]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.translator = translator
        self.operand_ids = set(operands)
        # Each fake tensor and its node, by the tensor's id. Holding the tensor keeps that id from being reused.
        self.known = operands

    def value_of(self, x: Any) -> Any:
        """Return our node for a fake tensor, or our form of a symbolic number. Anything else is returned as it is."""
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self.translator.symbols.number(x)
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self.known:
            raise Unsupported("PyTorch's decomposition of it uses a value that no kernel computes")
        _, node = self.known[id(x)]
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one call on fake tensors, translate it, and remember the nodes of its results."""
        kwargs = kwargs or {}
        if is_metadata_query(func):
            return func(*args, **kwargs)
        fakes = (args, kwargs)
        values = tree_map(self.value_of, fakes)
        op = self._functional_variant(func, args[0]) if func._schema.is_mutable else func
        result = func(*args, **kwargs)
        try:
            nodes = self.translator.translate(op, fakes, values, result)
        except Unsupported:
            if not isinstance(result, tuple):
                raise
            # Further results are mostly for gradients. If one is used after all, that is refused then.
            nodes = self.translator.translate(op, fakes, values, result, unused=range(1, len(result)))
        for fake, node in zip(tree_leaves(result), tree_leaves(nodes), strict=True):
            if node is not None:
                self.known[id(fake)] = (fake, node)
        return result

    def _functional_variant(self, op: OpOverload, target: Tensor) -> Any:
        """Find the out-of-place form of an operator that writes to `target`, such as `add` for `add_`.

        Raises `Unsupported` unless `target` is a temporary of the decomposition's own that no other tensor aliases.
        """
        name, overload = op.__name__.split(".")
        packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
        variant = getattr(packet, overload, None)
        aliases = [x for x, _ in self.known.values() if x.untyped_storage() is target.untyped_storage()]
        has_variant = variant is not None and variant is not op and torch.Tag.inplace_view not in op.tags
        is_private = len(aliases) <= 1 and id(target) not in self.operand_ids
        if not (has_variant and is_private):
            raise Unsupported("PyTorch's decomposition of it writes through a view")
        return variant
