"""Imports an ONNX model for one specialization: hints for its sizes, and values for inputs that decide shapes."""

import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from tensorglass.errors import CaptureError, InvalidGraph, TensorglassError, UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.onnx import operators  # noqa: F401
from tensorglass.frontends.onnx.control_flow import CONTROL_FLOW, INVALID_NODE_ERRORS, Value
from tensorglass.frontends.onnx.functions import check_against_schema, schema_function, why_missing
from tensorglass.frontends.onnx.lowering import Example, OnnxLowering
from tensorglass.frontends.onnx.model import (
    MAX_NESTING,
    MAX_NODES,
    MAX_RANK,
    AttributeReference,
    OnnxConstant,
    OnnxGraph,
    OnnxModel,
    Operation,
)
from tensorglass.frontends.onnx.registry import find_lowering
from tensorglass.frontends.onnx.values import Array, NeedsValue
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.shape_guards import bounds_guards, check_late_bounds, non_negative_guard
from tensorglass.ir.control import CheckSize
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.operators import Input, Weight
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.planner import MAX_BYTES
from tensorglass.program.signature import Argument, Signature

# What each tensor name stands for. An `Unsupported` is raised only if the tensor is used.
Scope = MutableMapping[str, Value | OnnxConstant | Unsupported | None]
SEQUENCE_OUTPUT = "it is a sequence, and an engine returns only tensors"
_signature_of = functools.cache(inspect.signature)


@tracing.span(Kind.COMPILE, "import the graph")
def import_model(
    model: OnnxModel,
    weights: Mapping[str, Array],
    arguments: Sequence[Argument],
    example: Example,
    has_control: bool,
) -> ImportedModel:
    """Translate `model` into our graph, starting again each time that another input turns out to decide a shape.

    `has_control` says whether the target runs loops and late sizes. Raises `NeedsValue` or `NeedsExample` if the
    example is no real call, and one is needed.
    """
    pinned: dict[str, Array] = {}
    while True:
        try:
            return OnnxImporter(model, OnnxLowering(weights, pinned, example, has_control)).run(arguments, pinned)
        except NeedsValue as need:
            if example.values is None:
                raise
            (name,) = need.args
            pinned[name] = example.values[name]


class OnnxImporter:
    """One attempt to translate a model, operation by operation, with its functions inlined."""

    def __init__(self, model: OnnxModel, g: OnnxLowering) -> None:
        self.model = model
        self.g = g
        self.operation_count = 0
        self.nesting = 0
        # The nodes of a function's body go by the node that calls it, and these by themselves.
        self._graph_operations = {id(operation) for operation in model.body.all_operations()}

    def run(self, arguments: Sequence[Argument], pinned: Mapping[str, Array]) -> ImportedModel:
        """Translate the main graph, and collect its weights, named tensors and signature."""
        g = self.g
        body = self.model.body
        g.sources = (Source("input"),)
        inputs = {x.name: g.add(Input(x.name, TensorType(x.shape or (), x.dtype or DType.F32))) for x in arguments}
        scope: Scope = {**body.constants, **inputs}
        for operation in body.operations:
            g.sources = self._sources_of(operation)
            with self._errors_naming(operation.title, operation.display_name):
                self._import_operation(operation, scope, self.model.opsets, {})
        g.sources = (Source("output"),)
        outputs = []
        for name in body.outputs:
            with self._errors_naming("output", name):
                outputs.append(self._output(name, scope))
        named = {name: scope[name] for x in body.operations if x.kind != "Constant" for name in x.outputs if name}
        names = {name: Alias.of(x) for name, x in named.items() if isinstance(x, Node)}
        graph = Graph(list(g.nodes), list(inputs.values()), outputs, names=names)
        graph.nodes = graph.needed_by([*graph.inputs, *graph.results(), *(at.node for at in graph.names.values())])
        graph = check_late_bounds(graph)
        graph.weights = {x.op.name: Alias.of(x) for x in graph.nodes if isinstance(x.op, Weight)}
        return ImportedModel(
            self.model.name,
            graph,
            self._signature(graph, arguments, pinned),
            weights={name: g.array(name) for name in graph.weights},
            is_decomposed=True,
            constant_value=g.constant_value,
        )

    def _sources_of(self, operation: Operation) -> tuple[Source]:
        return (Source(f"onnx.{operation.title}", operation.scope or operation.name, self.model.name),)

    def _signature(self, graph: Graph, arguments: Sequence[Argument], pinned: Mapping[str, Array]) -> Signature:
        """Build the signature with its shape guards, and refuse a model whose example sizes already break one."""
        listed = tuple(
            replace(x, pinned=tuple(pinned[x.name].reshape(-1).tolist())) if x.name in pinned else x for x in arguments
        )
        signature = Signature(listed, tuple(tuple(range(x.rank)) for x in graph.outputs))
        required = (non_negative_guard(*requirement) for requirement in self.g.shape_guards.items())
        guards = (*required, *bounds_guards(graph.nodes, fixed_too=True))
        for guard in guards:
            if not guard.holds.compute(signature.example_sizes()):
                raise CaptureError(f"'{self.model.name}' is not valid: {guard.otherwise}.")
        for op in (x.op for x in graph.nodes if isinstance(x.op, CheckSize) and not x.op.path):
            if typical(op.size) < 0 and not self.g.is_guessed(op.size):
                raise CaptureError(f"'{self.model.name}' is not valid: {op.otherwise}.")
        return replace(signature, guards=tuple(x for x in guards if x.holds.symbols()))

    @contextlib.contextmanager
    def _errors_naming(self, kind: str, name: str) -> Iterator[None]:
        """Turn a failure in the block into a public error that names the operation or output at fault."""
        try:
            yield
        except Unsupported as refusal:
            raise UnsupportedOperator(
                f"The {kind} '{name}' of '{self.model.name}' has no native code: {refusal}."
            ) from None
        except INVALID_NODE_ERRORS as error:
            if isinstance(error, TensorglassError) and not isinstance(error, InvalidGraph):
                raise
            reason = ", ".join([str(error), *getattr(error, "__notes__", ())])
            raise CaptureError(f"The {kind} '{name}' of '{self.model.name}' is not valid: {reason}.") from error

    def _value(self, name: str, scope: Scope) -> Any:
        """Get the node or the sequence called `name`, or None for an optional one that is left out."""
        if name and name not in scope:
            raise NameError(f"nothing before it defines '{name}'")
        value = scope.get(name)
        if isinstance(value, Unsupported):
            raise value
        return self.g.constant(value) if isinstance(value, OnnxConstant) else value

    def _output(self, name: str, scope: Scope) -> Node:
        value = self._value(name, scope)
        if value is None:
            raise ValueError(f"'{name}' has no value")
        if not isinstance(value, Node):
            raise Unsupported(SEQUENCE_OUTPUT)
        return value

    def _import_operation(
        self, operation: Operation, scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]
    ) -> None:
        """Translate one operation, and bind its results in `scope`.

        `outer` has the attributes of the function call that the operation is a part of.
        """
        self.operation_count += 1
        if self.operation_count > 2 * MAX_NODES:
            raise CaptureError(f"With its functions written out, the model has more than {2 * MAX_NODES:,} nodes.")
        attributes = _resolve_attributes(operation, outer)
        inputs = [self._value(name, scope) for name in operation.inputs]
        function = self.model.functions.get(operation.function_key)
        results: Sequence[Value | None]
        self.g.label = next(filter(None, operation.outputs), operation.kind)
        if function is None and (reason := why_missing(operation, opsets)):
            raise Unsupported(f"it needs {operation.title}, and {reason}")
        if function is None:
            check_against_schema(operation, opsets)
        if function is None and operation.title in CONTROL_FLOW:

            def inline(body: OnnxGraph, given: Sequence[Value]) -> list[Any]:
                return self._inline(body, ChainMap(dict(zip(body.inputs, given, strict=True)), scope), opsets, outer)

            results = CONTROL_FLOW[operation.title](self.g, inline, *inputs, **attributes)
        elif function is None and find_lowering(operation.title, opsets.get("", 0)):
            results = self._lower(operation, opsets.get("", 0), inputs, attributes)
        else:
            function = function or schema_function(operation, opsets, inputs, attributes)
            given: Scope = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
            results = self._inline(function, given, opsets | function.opsets, function.defaults | attributes)
        for n, name in enumerate(operation.outputs):
            if name and (n >= len(results) or results[n] is None):
                scope[name] = Unsupported(f"result {n} of {operation.title} has no kernel")
            elif name:
                scope[name] = _checked(self.g, x) if isinstance(x := results[n], Node) else x

    def _lower(
        self, operation: Operation, opset: int, inputs: list[Node | None], attributes: dict[str, Any]
    ) -> list[Value]:
        """Call the operation's registered lowering, unless it has an attribute that the lowering does not take."""
        g = self.g
        lowering = find_lowering(operation.title, opset)
        assert lowering is not None
        parameters = _signature_of(lowering).parameters
        takes_any = any(x.kind is inspect.Parameter.VAR_KEYWORD for x in parameters.values())
        unknown = attributes.keys() - parameters.keys()
        if unknown and not takes_any:
            raise Unsupported(f"its attribute '{min(unknown)}' is not known")
        while inputs and inputs[-1] is None:
            inputs.pop()
        g.opset = opset
        g.output_count = len(operation.outputs)
        try:
            results = lowering(g, *inputs, **attributes)
        except IndexError as error:  # A lowering indexes shapes and lists by the ranks that ONNX prescribes.
            types = ", ".join(str(x.type) for x in inputs if isinstance(x, Node))
            raise ValueError(f"its attributes and its operands, {types}, don't fit together") from error
        return [results] if isinstance(results, Node) else list(results)

    def _inline(
        self, body: OnnxGraph, scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]
    ) -> list[Value | None]:
        """Translate a function body or a branch in a scope of its own, and return its outputs."""
        if self.nesting >= MAX_NESTING:
            raise CaptureError(f"The model's graphs and functions are nested more than {MAX_NESTING} deep.")
        inner: Scope = ChainMap({**body.constants}, scope)
        label = self.g.label
        sources = self.g.sources
        self.nesting += 1
        try:
            for operation in body.operations:
                if id(operation) in self._graph_operations:
                    self.g.sources = self._sources_of(operation)
                try:
                    self._import_operation(operation, inner, opsets, outer)
                except INVALID_NODE_ERRORS as error:
                    if id(operation) in self._graph_operations:
                        error.add_note(f"in the {operation.title} '{operation.display_name}'")
                    raise
        finally:
            self.nesting -= 1
            self.g.label = label
            self.g.sources = sources
        return [self._value(name, inner) if name in inner else None for name in body.outputs]


def _resolve_attributes(operation: Operation, outer: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each reference among the attributes by its value in `outer`, and drop it if it has none."""
    attributes = {}
    for name, given in operation.attributes.items():
        value = outer.get(given.name) if isinstance(given, AttributeReference) else given
        if isinstance(value, Unsupported):
            raise value
        if value is not None:
            attributes[name] = value
    return attributes


def _checked(g: OnnxLowering, x: Node) -> Node:
    """Return the node `x`, unless it has too many axes, a negative size or too many bytes."""
    is_negative = any(typical(extent) < 0 and not g.is_guessed(extent) for extent in x.shape)
    if x.rank > MAX_RANK or is_negative or typical(x.type.nbytes) > MAX_BYTES >> 16:
        raise ValueError(f"its result would be {x.type}")
    return x
