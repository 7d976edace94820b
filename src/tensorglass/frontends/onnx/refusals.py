"""Finds everything in an ONNX model that has no native code, so that one error lists it all before any call.

An import stops at its first refusal. It also sees nothing past an input that it waits for, nor inside a branch that
the call at hand does not take. So a *survey* imports the model once more, on made-up inputs, and stops at nothing.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorglass.errors import CaptureError, UnsupportedOperator
from tensorglass.frontends.onnx.control_flow import INVALID_NODE_ERRORS, Value
from tensorglass.frontends.onnx.functions import missing_operations, operands_like_results
from tensorglass.frontends.onnx.importer import SEQUENCE_OUTPUT, OnnxImporter, Scope
from tensorglass.frontends.onnx.inputs import GUESSES, arguments_for, element_dtype, guessed_shapes
from tensorglass.frontends.onnx.lowering import Example, OnnxLowering
from tensorglass.frontends.onnx.model import DeclaredInput, OnnxGraph, OnnxModel, Operation
from tensorglass.frontends.onnx.sequences import TensorSequence
from tensorglass.frontends.onnx.values import MAX_ELEMENTS, Array, NeedsValue
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node, Source
from tensorglass.ir.operators import Input
from tensorglass.ir.types import DType, TensorType

# By operator and reason, the name of each node that is refused for it.
Refusals = defaultdict[tuple[str, str], dict[int, str]]


class _NotSurveyed(Unsupported):
    """Stands for a tensor that the survey could not build. An operation that reads it is not to blame."""


def refuse_unsupported(model: OnnxModel, weights: Mapping[str, Array], has_control: bool) -> None:
    """Raise one `UnsupportedOperator` that lists each operator, attribute and type that is refused, if any is."""
    refusals: Refusals = defaultdict(dict)
    for operation, reason in missing_operations(model):
        refusals[operation.title, reason][id(operation)] = operation.display_name
    with contextlib.suppress(CaptureError):  # The model is past a limit, which a real import reports.
        _Survey(model, weights, refusals, has_control).visit_model()
    lines = []
    for (title, reason), nodes in sorted(refusals.items()):
        first = next(iter(nodes.values()))
        which = f"'{first}'" if len(nodes) == 1 else f"({len(nodes)} of them, such as '{first}')"
        lines.append(f"  {title} {which}: {reason}")
    if lines:
        raise UnsupportedOperator("\n".join([f"These parts of '{model.name}' have no native code:", *lines])) from None


def has_branches(model: OnnxModel) -> bool:
    """Tell whether an import of the model may leave some of its nodes out."""
    bodies = (model.body, *model.functions.values())
    return any(operation.title == "If" for body in bodies for operation in body.all_operations())


class _Survey(OnnxImporter):
    """An import that notes each refusal and goes on, into every branch that some call may take.

    The made-up inputs may not suit a node, and that is no fault. Its results are then stand-ins of the right element
    type where ONNX's schema gives that, and otherwise unknown.
    """

    def __init__(self, model: OnnxModel, weights: Mapping[str, Array], refusals: Refusals, has_control: bool) -> None:
        self._pinned: dict[str, Array] = {}
        super().__init__(model, OnnxLowering(weights, self._pinned, Example(), has_control))
        self._refusals = refusals
        self._missing = {number for nodes in refusals.values() for number in nodes}
        # The others are from the function bodies in ONNX's schemas, whose refusals are charged to their callers.
        bodies = (model.body, *model.functions.values())
        self._own = {id(operation) for body in bodies for operation in body.all_operations()}
        self._entered: set[int] = set()

    def visit_model(self) -> None:
        body = self.model.body
        self.g.sources = (Source("survey"),)
        scope: Scope = {**body.constants, **self._made_up_inputs()}
        for operation in body.operations:
            self._import_operation(operation, scope, self.model.opsets, {})
        for name in body.outputs:
            value = scope.get(name)
            refusal = Unsupported(SEQUENCE_OUTPUT) if isinstance(value, TensorSequence) else value
            if isinstance(refusal, Unsupported) and not isinstance(refusal, _NotSurveyed):
                self._refusals["The output", str(refusal)][id(name)] = name

    def _made_up_inputs(self) -> Scope:
        """Give each input a guessed shape. One that is small enough to decide a shape also gets a value."""
        scope: Scope = {}
        taken: list[DeclaredInput] = []
        for declared in self.model.inputs:
            try:
                element_dtype(declared)
            except Unsupported as refusal:
                self._refusals["The input", str(refusal)][id(declared)] = declared.name
                scope[declared.name] = _NotSurveyed()
            else:
                taken.append(replace(declared, shape=(None, None)) if declared.shape is None else declared)
        shapes = guessed_shapes(taken, GUESSES[0])
        for argument, shape in zip(arguments_for(taken, shapes), shapes, strict=True):
            dtype = argument.dtype or DType.F32
            scope[argument.name] = self.g.add(Input(argument.name, TensorType(argument.shape or (), dtype)))
            if max(shape, default=0) <= MAX_ELEMENTS and np.prod(shape, dtype=float) <= MAX_ELEMENTS:
                # One is a valid size, step and scale. A flag is left off, as for a training mode.
                self._pinned[argument.name] = np.full(shape, dtype is not DType.BOOL, dtype.numpy)
        return scope

    def _import_operation(
        self, operation: Operation, scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]
    ) -> None:
        if id(operation) not in self._own:
            super()._import_operation(operation, scope, opsets, outer)
            return
        try:
            super()._import_operation(operation, scope, opsets, outer)
        except (_NotSurveyed, NeedsValue, *INVALID_NODE_ERRORS):
            self._stand_in_for_results(operation, scope, opsets)
        except Unsupported as refusal:
            if id(operation) not in self._missing:
                self._refusals[operation.title, str(refusal)][id(operation)] = operation.display_name
            self._stand_in_for_results(operation, scope, opsets)
        for body in self._graphs_left_out(operation, scope):
            with contextlib.suppress(Unsupported):  # Only its results are unknown.
                self._inline(body, {**scope, **dict.fromkeys(body.inputs, _NotSurveyed())}, opsets, outer)

    def _inline(
        self, body: OnnxGraph, scope: Scope, opsets: dict[str, int], outer: Mapping[str, Any]
    ) -> list[Value | None]:
        self._entered.add(id(body))
        return super()._inline(body, scope, opsets, outer)

    def _graphs_left_out(self, operation: Operation, scope: Scope) -> Sequence[OnnxGraph]:
        """List an operation's graphs that have not been imported, but for a branch that no call can take."""
        graphs = [x for x in operation.attributes.values() if isinstance(x, OnnxGraph) and id(x) not in self._entered]
        if graphs and operation.title == "If":
            with contextlib.suppress(Unsupported, *INVALID_NODE_ERRORS):
                if self.g.constant_value(self._value(operation.inputs[0], scope)) is not None:
                    return []
        return graphs

    def _stand_in_for_results(self, operation: Operation, scope: Scope, opsets: dict[str, int]) -> None:
        """Make each result of a failed operation a new input, like an operand that has its element type."""
        for name, operands in zip(operation.outputs, operands_like_results(operation, opsets), strict=True):
            like = next((x for x in map(scope.get, operands) if isinstance(x, Node)), None)
            if name:
                stand_in = f"stand-in {len(self.g.nodes)}"
                scope[name] = _NotSurveyed() if like is None else self.g.add(Input(stand_in, like.type))
