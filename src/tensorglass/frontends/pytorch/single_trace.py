"""Records the ATen calls of Dynamo's graph in one pass, for a graph that has no need of AOTAutograd.

AOTAutograd runs a graph twice under functionalization, and wraps each call, so that it can handle writes, aliases,
subclasses and gradients. Most inference graphs have none of those, and the first sign of one leaves the graph to it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from tensorglass.frontends.pytorch.functionalization import is_functional
from tensorglass.frontends.pytorch.in_place import is_opaque, remove_unobserved_writes
from tensorglass.frontends.pytorch.sources import tensors_in
from tensorglass.frontends.pytorch.storages import STORAGE_READERS
from tensorglass.frontends.pytorch.translator import is_metadata_query

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What the importer reads of a node in Dynamo's graph, to say where a call came from.
_SOURCE_KEYS = ("stack_trace", "nn_module_stack")
# These are not tagged as pointwise, but `remove_unobserved_writes` replaces them too.
_OTHER_REMOVABLE_WRITES = (aten.hardswish_.default,)
# The importer takes a call of this for the trace of a write.
_MADE_BY_FUNCTIONALIZATION = aten.unfold_backward.default


class _NeedsAotAutograd(Exception):
    """The graph does something that a plain record of its calls would not reproduce."""


def trace_once(module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule | None:
    """Give a functional ATen graph with the same placeholders as Dynamo's, or None if it needs AOTAutograd.

    Its outputs share no memory with its inputs, nor with one another.
    """
    if not _is_plain(module, examples):
        return None
    recorder = _Recorder()
    try:
        functional = recorder.run(module)
    except Exception:  # If the model is at fault, AOTAutograd raises the error that users know.
        return None
    if not _has_fresh_outputs(functional.graph):
        return None
    remove_unobserved_writes(functional)
    if not is_functional(functional.graph):
        return None
    functional.graph.eliminate_dead_code()
    return functional


def _is_plain(module: fx.GraphModule, examples: Sequence[Any]) -> bool:
    """Whether the graph takes only sizes and ordinary tensors on the CPU, and all its calls just compute values."""
    if torch._C._is_any_autocast_enabled():
        return False
    placeholders = module.graph.find_nodes(op="placeholder")
    if not all(map(_is_plain_input, placeholders, examples)):
        return False
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    return any(isinstance(x, Tensor) for x in examples) and all(map(_only_computes, calls))


def _is_plain_input(node: fx.Node, example: Any) -> bool:
    fake = node.meta.get("example_value")
    if isinstance(fake, torch.SymInt):
        return bool(fake.node.has_hint())
    if type(fake) is not FakeTensor or type(example) not in (Tensor, torch.nn.Parameter):
        return False
    if not (example.is_cpu and example.layout is torch.strided and not example.is_nested):
        return False
    sizes: Sequence[Any] = fake.shape
    has_hints = all(size.node.has_hint() for size in sizes if isinstance(size, torch.SymInt))
    # AOTAutograd resolves a lazy conjugate or negation.
    is_lazy = example.is_conj() or example.is_neg()
    return has_hints and not is_lazy and fake.requires_grad == example.requires_grad


def _only_computes(node: fx.Node) -> bool:
    """Whether a call changes no mode, such as grad mode or autocast, and makes no size that depends on the data."""
    if node.op not in ("call_function", "call_method") or is_opaque(node) or node.meta.get("unbacked_bindings"):
        return False
    if node.target is torch._C._log_api_usage_once:
        return True
    value = node.meta.get("example_value")
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(x, (FakeTensor, int, float, *_SYMBOLIC)) for x in values)


def _has_fresh_outputs(graph: fx.Graph) -> bool:
    """Whether each output has memory of its own, and does not require grad."""
    outputs = _fakes_of(graph.output_node().args[0])
    storages = {x.untyped_storage()._cdata for x in outputs}
    given = {x.untyped_storage()._cdata for x in _fakes_of(graph.find_nodes(op="placeholder"))}
    return len(storages) == len(outputs) and storages.isdisjoint(given) and not any(x.requires_grad for x in outputs)


def _fakes_of(nodes: Any) -> list[Tensor]:
    return tensors_in(map_arg(nodes, lambda node: node.meta["val"]))


class _Recorder(TorchDispatchMode):
    """A dispatch mode that adds a node for each ATen call, while Dynamo's graph runs on Dynamo's fake inputs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = fx.Graph()
        self._root = torch.nn.Module()
        # The node of each fake tensor, by its id. The node holds the tensor, which keeps that id from being reused.
        self._tensors: dict[int, fx.Node] = {}
        # The node of each symbolic number, by its SymPy expression.
        self._numbers: dict[Any, fx.Node] = {}
        self._source: dict[str, Any] = {}

    def run(self, module: fx.GraphModule) -> fx.GraphModule:
        placeholders = module.graph.find_nodes(op="placeholder")
        values = {node: self._placeholder(node) for node in placeholders}
        fake_mode = next(x.fake_mode for x in values.values() if isinstance(x, FakeTensor))
        with fake_mode, enable_python_dispatcher(), self:
            for node in module.graph.nodes:
                if node.op.startswith("call_"):
                    self._source = {key: node.meta[key] for key in _SOURCE_KEYS if key in node.meta}
                    values[node] = _call(node, values)
        self._source = {}
        results = map_arg(module.graph.output_node().args[0], values.__getitem__)
        self._graph.output(map_aggregate(results, self._argument))
        return _LazyGraphModule(self._root, self._graph)

    def _placeholder(self, original: fx.Node) -> Any:
        fake = original.meta["example_value"]
        node = self._graph.placeholder(original.name)
        node.meta["val"] = fake
        if isinstance(fake, Tensor):
            self._tensors[id(fake)] = node
        else:
            self._numbers.setdefault(fake.node.expr, node)
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_metadata_query(func):
            return func(*args, **kwargs)
        if func._can_decompose():  # In inference mode, no autograd kernel has done this on the way here.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if not _is_recordable(func):
            raise _NeedsAotAutograd
        if func is aten.lift_fresh.default:
            return self._constant(*args)
        node_args: Any = map_aggregate((args, kwargs), self._argument)
        result = func(*args, **kwargs)
        self._note_result(self._add(func, *node_args), result)
        return result

    def _add(self, target: Any, args: Any, kwargs: Any = None) -> fx.Node:
        name = target.overloadpacket.__name__ if isinstance(target, OpOverload) else None
        node = self._graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update(self._source)
        return node

    def _note_result(self, node: fx.Node, result: Any) -> None:
        node.meta["val"] = result
        if isinstance(result, list | tuple):
            for number, item in enumerate(result):
                if item is not None:
                    self._note_result(self._add(operator.getitem, (node, number)), item)
        elif isinstance(result, FakeTensor) and result.layout is torch.strided:
            self._tensors[id(result)] = node
        else:
            raise _NeedsAotAutograd

    def _constant(self, x: Any) -> Any:
        """Record a tensor that the model makes from Python's numbers, as by `torch.tensor`."""
        if isinstance(x, FakeTensor):
            raise _NeedsAotAutograd
        name = f"_tensor_constant{len(self._root._buffers)}"
        self._root.register_buffer(name, x)
        node = self._graph.create_node("get_attr", name)
        node.meta["val"] = aten.lift_fresh.default(x)
        copy = aten.lift_fresh_copy.default(x)
        self._note_result(self._add(aten.lift_fresh_copy.default, (node,)), copy)
        return copy

    def _argument(self, value: Any) -> Any:
        """Give the node that stands for a tensor or a symbolic number. Anything else stands for itself."""
        if isinstance(value, Tensor):
            if id(value) not in self._tensors:
                raise _NeedsAotAutograd
            return self._tensors[id(value)]
        return self._number(value) if isinstance(value, _SYMBOLIC) else value

    def _number(self, value: Any) -> Any:
        expr = value.node.expr
        kind = value.node.pytype
        if not expr.free_symbols:
            return kind(expr)
        if expr not in self._numbers:
            symbols = sorted(expr.free_symbols, key=str)
            if not all(symbol in self._numbers for symbol in symbols):
                raise _NeedsAotAutograd
            operands = tuple(self._numbers[symbol] for symbol in symbols)
            self._numbers[expr] = self._add(_evaluator(expr, symbols, kind), operands)
            self._numbers[expr].meta["val"] = value
        return self._numbers[expr]


def _call(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """Make one call of Dynamo's graph."""
    operands: Any = map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = operands
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _is_recordable(op: OpOverload) -> bool:
    """Whether `op` is PyTorch's own, and either writes nothing or has an out-of-place form that may replace it."""
    if op.namespace not in ("aten", "prims") or op is _MADE_BY_FUNCTIONALIZATION or str(op) in STORAGE_READERS:
        return False
    return not op._schema.is_mutable or torch.Tag.pointwise in op.tags or op in _OTHER_REMOVABLE_WRITES


def _evaluator(expr: Any, symbols: Sequence[Any], kind: type) -> Callable[..., Any]:
    """Make the function that computes a SymPy expression. It runs only if the importer can't express that."""

    def symbolic_number(*values: int) -> Any:
        return kind(expr.subs(dict(zip(symbols, values, strict=True))))

    return symbolic_number
