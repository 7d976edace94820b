"""From an ONNX model to our graph, for one case: hints for the sizes, and the values of inputs that decide shapes."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from tensorglass.errors import CaptureError, InvalidGraph, TensorglassError, UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.onnx import operators  # noqa: F401
from tensorglass.frontends.onnx.functions import schema_function, why_missing
from tensorglass.frontends.onnx.lowering import LOWERINGS, Lowering
from tensorglass.frontends.onnx.model import (
    MAX_NESTING,
    MAX_NODES,
    MAX_RANK,
    Body,
    Constant,
    OnnxModel,
    Operation,
    Reference,
)
from tensorglass.frontends.onnx.values import Array, NeedsValue
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.shape_guards import bounds_guards, non_negative_guard
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.operators import Choice, Input, Weight
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.planner import MAX_BYTES
from tensorglass.program.signature import Argument, Signature

Scope = MutableMapping[str, Node | Constant | Unsupported | None]
# What building a graph raises when a node's operands or attributes don't fit it.
_MISFITS = (InvalidGraph, ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)
_signature_of = functools.cache(inspect.signature)


@tracing.span(Kind.COMPILE, "import the graph")
def import_model(
    model: OnnxModel,
    weights: Mapping[str, Array],
    arguments: Sequence[Argument],
    values: Sequence[Any] | None,
    guessing: bool,
) -> ImportedModel:
    """`values` are a call's arguments. Raises `NeedsValue` or `NeedsExample` if it can't do without one."""
    pinned: dict[str, Array] = {}
    while True:
        try:
            return _Importer(model, Lowering(weights, pinned, guessing)).run(arguments, pinned)
        except NeedsValue as need:
            if values is None:
                raise
            pinned |= {x.name: value for x, value in zip(arguments, values, strict=True) if x.name == need.args[0]}


class _Importer:
    def __init__(self, model: OnnxModel, g: Lowering) -> None:
        self.model, self.g = model, g
        self.count = self.depth = 0

    def run(self, arguments: Sequence[Argument], pinned: Mapping[str, Array]) -> ImportedModel:
        g, body = self.g, self.model.body
        g.sources = (Source("input"),)
        inputs = {x.name: g.add(Input(x.name, TensorType(x.shape or (), x.dtype or DType.F32))) for x in arguments}
        scope: Scope = {**body.constants, **inputs}
        for operation in body.operations:
            g.sources = (Source(f"onnx.{operation.title}", operation.scope or operation.name, self.model.name),)
            self._blaming(
                operation.title,
                operation.name or "".join(operation.outputs[:1]),
                self._step,
                operation,
                scope,
                self.model.opsets,
                {},
            )
        g.sources = (Source("output"),)
        outputs = [self._blaming("output", name, self._required, name, scope) for name in body.outputs]
        named = {name: scope[name] for x in body.operations if x.kind != "Constant" for name in x.outputs if name}
        names = {name: Alias.of(x) for name, x in named.items() if isinstance(x, Node)}
        graph = Graph(list(g.nodes), list(inputs.values()), outputs, names=names)
        graph.nodes = graph.needed_by([*graph.inputs, *graph.outputs, *(at.node for at in graph.names.values())])
        graph.weights = {x.op.name: Alias.of(x) for x in graph.nodes if isinstance(x.op, Weight)}
        return ImportedModel(
            self.model.name,
            graph,
            self._signature(graph, arguments, pinned),
            weights={name: g.array(name) for name in graph.weights},
            is_decomposed=True,
            constant_value=g.number,
        )

    def _signature(self, graph: Graph, arguments: Sequence[Argument], pinned: Mapping[str, Array]) -> Signature:
        listed = tuple(
            replace(x, pinned=tuple(pinned[x.name].reshape(-1).tolist())) if x.name in pinned else x for x in arguments
        )
        signature = Signature(listed, tuple(tuple(range(x.rank)) for x in graph.outputs))
        required = (non_negative_guard(*requirement) for requirement in self.g.shape_guards.items())
        conditions = (*required, *bounds_guards(graph.nodes, fixed_too=True))
        for condition in conditions:
            if not condition.holds.compute(signature.example_sizes()):
                raise CaptureError(f"'{self.model.name}' is not valid: {condition.otherwise}.")
        return replace(signature, guards=tuple(x for x in conditions if x.holds.symbols()))

    def _blaming(self, kind: str, name: str, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Unsupported as refusal:
            raise UnsupportedOperator(
                f"The {kind} '{name}' of '{self.model.name}' has no native code: {refusal}."
            ) from None
        except _MISFITS as error:
            if isinstance(error, TensorglassError) and not isinstance(error, InvalidGraph):
                raise
            raise CaptureError(f"The {kind} '{name}' of '{self.model.name}' is not valid: {error}.") from error

    def _value(self, name: str, scope: Scope) -> Node | None:
        if name and name not in scope:
            raise NameError(f"nothing before it defines '{name}'")
        if isinstance(value := scope.get(name), Unsupported):
            raise value
        return self.g.constant(value) if isinstance(value, Constant) else value

    def _required(self, name: str, scope: Scope) -> Node:
        if (value := self._value(name, scope)) is None:
            raise ValueError(f"'{name}' has no value")
        return value

    def _step(self, operation: Operation, scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]) -> None:
        """`outer` are the attributes of the function call that this is a part of."""
        self.count += 1
        if self.count > 2 * MAX_NODES:
            raise CaptureError(f"With its functions written out, the model has more than {2 * MAX_NODES:,} nodes.")
        resolved = ((k, outer.get(x.name) if isinstance(x, Reference) else x) for k, x in operation.attributes.items())
        attributes = {name: value for name, value in resolved if value is not None}
        for refusal in (x for x in attributes.values() if isinstance(x, Unsupported)):
            raise refusal
        inputs = [self._value(name, scope) for name in operation.inputs]
        function = self.model.functions.get((operation.domain, operation.kind, operation.overload))
        results: Sequence[Node | None]
        if function is None and (reason := why_missing(operation, opsets)):
            raise Unsupported(f"it needs {operation.title}, and {reason}")
        if function is None and operation.title == "If":
            branches = [attributes[name] for name in ("then_branch", "else_branch")]
            results = self._choose(self._required(operation.inputs[0], scope), branches, scope, opsets, outer)
        elif function is None and operation.title in LOWERINGS:
            results = self._lower(operation, opsets[""], inputs, attributes)
        else:
            function = function or schema_function(operation, opsets, inputs, attributes)
            given: Scope = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
            results = self._walk(function, given, opsets | function.opsets, function.defaults | attributes)
        for n, name in enumerate(operation.outputs):
            if name and (n >= len(results) or results[n] is None):
                scope[name] = Unsupported(f"result {n} of {operation.title} has no kernel")
            elif name:
                scope[name] = _checked(results[n])

    def _lower(
        self, operation: Operation, opset: int, inputs: list[Node | None], attributes: dict[str, Any]
    ) -> list[Node]:
        lowering, g = LOWERINGS[operation.kind], self.g
        parameters = _signature_of(lowering).parameters
        if "settings" not in parameters and (unknown := attributes.keys() - parameters.keys()):
            raise Unsupported(f"its attribute '{min(unknown)}' is not known")
        while inputs and inputs[-1] is None:
            inputs.pop()
        g.opset, g.outputs = opset, len(operation.outputs)
        results = lowering(g, *inputs, **attributes)
        return [results] if isinstance(results, Node) else list(results)

    def _walk(self, body: Body, scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]) -> list[Node | None]:
        if self.depth >= MAX_NESTING:
            raise CaptureError(f"The model's graphs and functions are nested more than {MAX_NESTING} deep.")
        inner: Scope = ChainMap({**body.constants}, scope)
        self.depth += 1
        try:
            for operation in body.operations:
                self._step(operation, inner, opsets, outer)
        finally:
            self.depth -= 1
        return [self._value(name, inner) if name in inner else None for name in body.outputs]

    def _choose(
        self, condition: Node, branches: list[Body], scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]
    ) -> Sequence[Node | None]:
        """Both branches are compiled if the data decides and their results are alike. Otherwise one is inlined."""
        g = self.g
        if g.varies(condition):
            margins = dict(g.shape_guards)
            try:
                pairs = list(zip(*(self._walk(branch, scope, opsets, outer) for branch in branches), strict=True))
                if all(x and y and x.type == y.type for x, y in pairs):
                    holds = g.reshape(condition, ())
                    return [g.add(Choice(), holds, *pair) for pair in pairs]
            except _MISFITS as error:  # A branch need only be valid when it is taken.
                if isinstance(error, CaptureError):
                    raise
            g.shape_guards = margins
        (taken,) = g.integers(condition)
        return self._walk(branches[not taken], scope, opsets, outer)


def _checked(x: Any) -> Node:
    assert isinstance(x, Node)
    if x.rank > MAX_RANK or min(map(typical, x.shape), default=0) < 0 or typical(x.type.nbytes) > MAX_BYTES >> 16:
        raise ValueError(f"its result would be {x.type}")
    return x
