"""Which definition an operation has: a lowering of ours, or a function body from the model or from ONNX's schemas."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import defs

from tensorglass.errors import UnsupportedOperator
from tensorglass.frontends.onnx.lowering import LOWERINGS
from tensorglass.frontends.onnx.model import Body, Converter, OnnxModel, Operation
from tensorglass.frontends.onnx.tensors import ELEMENT_TYPES
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node

# An older operator set is read where it defines an operator as this one does. A newer one may change any operator.
OLDEST_OPSET, NEWEST_OPSET = 11, 29


@functools.cache
def _schema(kind: str, domain: str, opset: int) -> Any:
    try:
        return defs.get_schema(kind, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def why_missing(operation: Operation, opsets: dict[str, int]) -> str | None:
    kind, domain, opset = operation.kind, operation.domain, opsets.get(operation.domain, 0)
    if (schema := _schema(kind, domain, opset)) is None:
        return f"ONNX's opset {opset} has no such operator" if not domain else "it is not a standard operator"
    if not domain and (
        opset > defs.onnx_opset_version() or (schema.since_version > NEWEST_OPSET and kind in LOWERINGS)
    ):
        return f"opset {opset} is newer than {min(NEWEST_OPSET, defs.onnx_opset_version())}, the newest that is known"
    if (
        not domain
        and opset < OLDEST_OPSET
        and schema.since_version != _schema(kind, domain, OLDEST_OPSET).since_version
    ):
        return f"it is from opset {opset}; convert the model to opset {OLDEST_OPSET} or later"
    has_lowering = not domain and (kind in LOWERINGS or kind == "If")
    return None if has_lowering or schema.has_function or schema.has_context_dependent_function else "it has no kernel"


def refuse_missing(model: OnnxModel) -> None:
    missing: Counter[tuple[str, str]] = Counter()
    examples: dict[str, str] = {}
    pending, seen = [(model.body, model.opsets)], set()
    while pending:
        body, opsets = pending.pop()
        for operation in body.all_operations():
            if (key := (operation.domain, operation.kind, operation.overload)) in model.functions:
                pending += [(model.functions[key], opsets | model.functions[key].opsets)] * (key not in seen)
                seen.add(key)
            elif reason := why_missing(operation, opsets):
                missing[operation.title, reason] += 1
                examples.setdefault(operation.title, operation.name or "".join(operation.outputs[:1]))
    if missing:
        lines = (
            f"  {title} ({n} of them, such as '{examples[title]}'): {why}"
            for (title, why), n in sorted(missing.items())
        )
        raise UnsupportedOperator("\n".join([f"'{model.name}' has operators with no native code:", *lines]))


def schema_function(
    operation: Operation, opsets: dict[str, int], inputs: Sequence[Node | None], attributes: dict[str, Any]
) -> Body:
    opset = opsets[operation.domain]
    schema, converter = _schema(operation.kind, operation.domain, opset), Converter(None, inline=True)
    defaults = {
        name: converter.attribute(x.default_value) for name, x in schema.attributes.items() if x.default_value.type
    }
    try:
        if schema.has_function:
            text = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, opset))
        else:
            node = onnx.NodeProto.FromString(operation.message)
            for attribute in [x for x in node.attribute if x.ref_attr_name]:
                node.attribute.remove(attribute)
                if attribute.name in attributes:
                    node.attribute.append(onnx.helper.make_attribute(attribute.name, attributes[attribute.name]))
            if any(isinstance(x, Body) for x in attributes.values()):
                raise Unsupported("it holds a graph")
            # An input that the enclosing function was not given is left out here too.
            node.input[:] = [name if x else "" for name, x in zip(node.input, inputs, strict=False)]
            version = _nearest(schema.context_dependent_function_opset_versions, opset)
            types = [_type_message(x) for x in inputs]
            text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    except (ValueError, RuntimeError, IndexError) as error:
        raise Unsupported(f"ONNX has no definition of it for these operands ({error})") from None
    body = converter.function(onnx.FunctionProto.FromString(text))
    if not body.outputs:
        raise Unsupported("ONNX has no definition of it for these operands")
    return replace(body, defaults=defaults)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_message(x: Node | None) -> bytes:
    if x is None:
        return b""
    shape = [extent if isinstance(extent, int) else str(extent) for extent in x.shape]
    return bytes(onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[x.dtype], shape).SerializeToString())
