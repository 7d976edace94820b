"""Finds each operation's definition: a lowering of ours, or a function body from the model or ONNX's schemas."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import defs

from tensorglass.frontends.onnx.control_flow import CONTROL_FLOW
from tensorglass.frontends.onnx.model import OnnxGraph, OnnxModel, Operation, ProtoReader
from tensorglass.frontends.onnx.registry import LOWERINGS, find_lowering
from tensorglass.frontends.onnx.tensors import ELEMENT_TYPES
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node

# An older operator set is read where it defines an operator as this one does. A newer one may change any operator.
OLDEST_OPSET = 7
NEWEST_OPSET = 29
# ONNX Runtime has these in the standard domain of every opset, and its optimizers and older exporters write them there.
_IN_EVERY_OPSET = {
    "Affine",
    "Crop",
    "DynamicSlice",
    "ImageScaler",
    "LayerNormalization",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
    "SimplifiedLayerNormalization",
    "ThresholdedRelu",
}


@functools.cache
def _schema(kind: str, domain: str, opset: int) -> Any:
    """Look up ONNX's schema of an operator in `opset`, or None if it has none."""
    try:
        return defs.get_schema(kind, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def why_missing(operation: Operation, opsets: dict[str, int]) -> str | None:
    """Explain why `operation` has neither a lowering nor a function body in its schema, or return None if it has."""
    kind = operation.kind
    domain = operation.domain
    opset = opsets.get(domain, 0)
    is_standard = not domain
    if not is_standard and operation.title in LOWERINGS:
        return None
    schema = _schema(kind, domain, opset)
    if schema is None and operation.title in _IN_EVERY_OPSET:
        return None
    if domain == "com.microsoft.nchwc":
        return "its layout is that of the CPU that optimized the file; save it at ORT_ENABLE_EXTENDED or below"
    if domain == "com.microsoft":
        return "it is one of ONNX Runtime's own operators, and has no kernel"
    if schema is None:
        return f"ONNX's opset {opset} has no such operator" if is_standard else "it is not a standard operator"
    if is_standard:
        if opset > defs.onnx_opset_version() or (schema.since_version > NEWEST_OPSET and kind in LOWERINGS):
            newest = min(NEWEST_OPSET, defs.onnx_opset_version())
            return f"opset {opset} is newer than {newest}, the newest that is known"
        if opset < OLDEST_OPSET and schema.since_version != _schema(kind, domain, OLDEST_OPSET).since_version:
            return f"it is from opset {opset}; convert the model to opset {OLDEST_OPSET} or later"
        if kind == "Scan" and opset < 9:
            return f"it is from opset {opset}; convert the model to opset 9 or later"
        if find_lowering(kind, opset) or kind in CONTROL_FLOW:
            return None
    return None if schema.has_function or schema.has_context_dependent_function else "it has no kernel"


def check_against_schema(operation: Operation, opsets: dict[str, int]) -> None:
    """Raise `TypeError` if `operation` has too many inputs, or lacks an input or an attribute that ONNX requires."""
    schema = _schema(operation.kind, operation.domain, opsets.get(operation.domain, 0))
    if schema is None:
        return
    given = operation.inputs
    if any(given[schema.max_input :]):
        raise TypeError(f"it has {len(given)} inputs, and takes at most {schema.max_input}")
    for position, parameter in enumerate(schema.inputs[: schema.min_input]):
        is_optional = parameter.option == defs.OpSchema.FormalParameterOption.Optional
        if not (is_optional or any(given[position : position + 1])):
            raise TypeError(f"its input '{parameter.name}' is missing")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in operation.attributes:
            raise TypeError(f"its attribute '{name}' is missing")


def missing_operations(model: OnnxModel) -> Iterator[tuple[Operation, str]]:
    """Yield each operation that has no definition, in functions and branches too, with the reason."""
    pending = [(model.body, model.opsets)]
    seen = set()
    while pending:
        body, opsets = pending.pop()
        for operation in body.all_operations():
            key = operation.function_key
            if key in model.functions:
                if key not in seen:
                    seen.add(key)
                    pending.append((model.functions[key], opsets | model.functions[key].opsets))
            elif reason := why_missing(operation, opsets):
                yield operation, reason


def operands_like_results(operation: Operation, opsets: dict[str, int]) -> list[list[str]]:
    """List, for each of an operation's results, the operands that ONNX's schema says have its element type."""
    schema = _schema(operation.kind, operation.domain, opsets.get(operation.domain, 0))
    if schema is None:
        return [[] for _ in operation.outputs]

    def type_at(parameters: Sequence[Any], position: int) -> str | None:
        """Name a parameter's type. The last parameter may repeat, and then its values may differ in type."""
        parameter = parameters[min(position, len(parameters) - 1)] if parameters else None
        return parameter.type_str if parameter and parameter.is_homogeneous else None

    operands = [(name, type_at(schema.inputs, n)) for n, name in enumerate(operation.inputs)]
    results = [type_at(schema.outputs, n) for n in range(len(operation.outputs))]
    return [[name for name, kind in operands if kind and kind == result] for result in results]


def schema_function(
    operation: Operation, opsets: dict[str, int], inputs: Sequence[Node | None], attributes: dict[str, Any]
) -> OnnxGraph:
    """Get the function body that ONNX's schema gives for `operation`, which may depend on its operands."""
    opset = opsets[operation.domain]
    schema = _schema(operation.kind, operation.domain, opset)
    reader = ProtoReader(None, inline=True)
    defaults = {
        name: reader.attribute(x.default_value) for name, x in schema.attributes.items() if x.default_value.type
    }
    try:
        if schema.has_function:
            serialized = schema.get_function_with_opset_version(_version_for(schema.function_opset_versions, opset))
        else:
            node = _node_message(operation, inputs, attributes)
            version = _version_for(schema.context_dependent_function_opset_versions, opset)
            types = [_type_message(x) for x in inputs]
            serialized = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
    except (ValueError, RuntimeError, IndexError) as error:
        raise Unsupported(f"ONNX has no definition of it for these operands ({error})") from None
    body = reader.function(onnx.FunctionProto.FromString(serialized))
    if not body.outputs:
        raise Unsupported("ONNX has no definition of it for these operands")
    return replace(body, defaults=defaults)


def _node_message(operation: Operation, inputs: Sequence[Node | None], attributes: dict[str, Any]) -> onnx.NodeProto:
    """Rebuild the `NodeProto` of `operation`, with its references to the caller's attributes resolved."""
    node: onnx.NodeProto = onnx.NodeProto.FromString(operation.message)
    for attribute in [x for x in node.attribute if x.ref_attr_name]:
        node.attribute.remove(attribute)
        if attribute.name in attributes:
            node.attribute.append(onnx.helper.make_attribute(attribute.name, attributes[attribute.name]))
    if any(isinstance(x, OnnxGraph) for x in attributes.values()):
        raise Unsupported("it holds a graph")
    # An input that the enclosing function was not given is left out here too.
    node.input[:] = [name if x else "" for name, x in zip(node.input, inputs, strict=False)]
    return node


def _version_for(versions: Sequence[int], opset: int) -> int:
    """Choose the newest of `versions` that `opset` includes, or else the oldest."""
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_message(x: Node | None) -> bytes:
    """Serialize the type of `x` as a `TypeProto`, which is empty for an input that is left out."""
    if x is None:
        return b""
    shape = [extent if isinstance(extent, int) else str(extent) for extent in x.shape]
    return bytes(onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[x.dtype], shape).SerializeToString())
