"""Translates one ATen call: by its lowering, or else by PyTorch's decomposition of it into calls that have one."""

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
from tensorglass.frontends.pytorch.lowerings import LOWERINGS, Lowering
from tensorglass.frontends.pytorch.sources import operator_name
from tensorglass.frontends.pytorch.storages import READERS, Storages
from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node
from tensorglass.program.formulas import Computed

# Decompositions that are known to differ from eager PyTorch, which is the oracle.
_UNFAITHFUL = ("upsample", "_upsample", "resize")
MAX_DECOMPOSITION_DEPTH = 12


class Translator:
    def __init__(self, g: Lowering, symbols: Symbols, fake_mode: Any) -> None:
        self.g, self.symbols, self.fake_mode = g, symbols, fake_mode
        self.storages = Storages(g, symbols)
        self._open: list[OpOverload] = []

    def translate(self, op: OpOverload, fakes: Any, values: Any, result: Any, unused: Collection[int] = ()) -> Any:
        """`fakes` and `values` are `(args, kwargs)`, as PyTorch's fake tensors and as our nodes.

        A lowering may leave out a result, which is fine if its number is in `unused`. Raises `Unsupported`.
        """
        several = isinstance(result, list | tuple)
        parts = list(result) if several else [result]
        if not all(isinstance(part, Tensor) for n, part in enumerate(parts) if n not in unused):
            raise Unsupported("there is no kernel for it" if result is None else "its result is read by Python")
        nodes: Sequence[Node | None] | None = None
        if str(op) in READERS:
            x, *arguments = _by_position(op, *values)
            nodes = [self.storages.as_strided(fakes[0][0], x, arguments)]
        elif str(op) in LOWERINGS:
            nodes = self._lower(op, fakes, values, parts)
        if nodes is None or any(node is None and n not in unused for n, node in enumerate(nodes)):
            nodes = self._decompose(op, fakes, values)
        checked: list[Node | None] = []
        for n, (node, part) in enumerate(zip(nodes, parts, strict=True)):
            if n in unused:
                checked.append(None)
                continue
            expected = self.symbols.type(part)
            if node is None or (node := self.g.conform(node, expected.shape)).shape != expected.shape:
                raise Unsupported(f"its shape {list(expected.shape)} can't be derived from its operands' shapes")
            checked.append(node := self.g.cast(node, expected.dtype))
            self.storages.note(part, node)
        return checked if several else checked[0]

    def _lower(self, op: OpOverload, fakes: Any, values: Any, parts: list[Any]) -> Sequence[Node | None] | None:
        """None if the lowering leaves this case to the decomposition."""
        g = self.g
        g.results, g.fakes = [self.symbols.type(part) for part in parts], fakes[0]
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
        whole = str(op) not in DECOMPOSITIONS and not op._can_decompose()
        if whole and torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("it draws random numbers")
        if whole and torch.Tag.dynamic_output_shape in op.tags:
            raise Unsupported("its result's size depends on the data")
        inside = f" for {operator_name(op)}, which it needs" if self._open else " for it"
        missing = Unsupported("there is no kernel" + inside)
        decomposition = _decomposition_of(op)
        if decomposition is None or op in self._open or len(self._open) >= MAX_DECOMPOSITION_DEPTH:
            raise missing
        pairs = zip(tree_leaves(fakes), tree_leaves(values), strict=True)
        recorder = _Recorder(self, {id(fake): (fake, value) for fake, value in pairs if isinstance(fake, Tensor)})
        guards = getattr(self.fake_mode.shape_env, "guards", [])
        guards_before = len(guards)
        self._open.append(op)
        try:
            with torch.no_grad(), self.fake_mode, enable_python_dispatcher(), recorder:
                result = decomposition(*fakes[0], **fakes[1])
        except Unsupported:
            raise
        except Exception as error:  # A decomposition may fail in any way on a case that it was not written for.
            raise missing from error
        finally:
            self._open.pop()
        if result is NotImplemented:
            raise missing
        if not all(map(is_incidental, guards[guards_before:])):
            raise Unsupported("PyTorch's decomposition of it holds only for some sizes")
        return [recorder.value(part) for part in (result if isinstance(result, list | tuple) else [result])]


def _by_position(op: OpOverload, args: Sequence[Any], kwargs: Any) -> list[Any]:
    return [
        *args,
        *(kwargs.get(argument.name, argument.default_value) for argument in op._schema.arguments[len(args) :]),
    ]


def _decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    if str(op) in DECOMPOSITIONS:
        return lambda *args, **kwargs: DECOMPOSITIONS[str(op)](*_by_position(op, args, kwargs))
    if op.__name__.startswith(_UNFAITHFUL):
        return None
    if op._can_decompose():
        return op.decompose
    return torch._decomp.decomposition_table.get(op)


class _Recorder(TorchDispatchMode):
    """Translates each call that a decomposition makes, so that nothing is traced twice."""

    def __init__(self, translator: Translator, known: dict[int, tuple[Tensor, Node]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.translator, self.known, self.given = translator, known, set(known)

    def value(self, x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self.translator.symbols.number(x)
        if isinstance(x, Tensor) and id(x) not in self.known:
            raise Unsupported("PyTorch's decomposition of it uses a value that no kernel computes")
        return self.known[id(x)][1] if isinstance(x, Tensor) else x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fakes = (args, kwargs or {})
        if func.namespace == "prim" or func.__name__.startswith(("sym_", "is_contiguous", "_assert_tensor_metadata")):
            return func(*args, **fakes[1])  # A question about a tensor's shape or device.
        values = tree_map(self.value, fakes)
        op = self._functional_twin(func, args[0]) if func._schema.is_mutable else func
        result = func(*args, **fakes[1])
        try:
            nodes = self.translator.translate(op, fakes, values, result)
        except Unsupported:
            if not isinstance(result, tuple):
                raise
            # Further results are mostly for gradients. If one is used after all, that is refused then.
            nodes = self.translator.translate(op, fakes, values, result, unused=range(1, len(result)))
        for part, node in zip(tree_leaves(result), tree_leaves(nodes), strict=True):
            if node is not None:
                self.known[id(part)] = (part, node)
        return result

    def _functional_twin(self, op: OpOverload, target: Tensor) -> Any:
        """A decomposition may update a temporary of its own in place, if nothing else is a view of it."""
        name, overload = op.__name__.split(".")
        twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
        sharing = [x for x, _ in self.known.values() if x.untyped_storage() is target.untyped_storage()]
        if (
            twin is None
            or twin is op
            or torch.Tag.inplace_view in op.tags
            or len(sharing) > 1
            or id(target) in self.given
        ):
            raise Unsupported("PyTorch's decomposition of it writes through a view")
        return twin
