"""What a session tells about its model, in the form that ONNX Runtime gives it."""

import contextlib
import functools
import re
from dataclasses import dataclass

import onnx
from onnx import TensorProto, shape_inference

# Before this version of the format every initializer had to be listed as an input, so that says nothing.
_FIRST_IR_WITH_DEFAULTS = 4
# What ONNX's shape inference names a dimension that it can't work out.
_INVENTED_NAME = re.compile(r"unk__\d+")

Dimensions = list[int | str | None]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. `type` is as in "tensor(float)", and each dimension is a size, a name or None."""

    name: str
    type: str
    shape: Dimensions


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class ModelDescription:
    """Reads a model's declarations from its skeleton.

    Attributes:
        defaults: The inputs that have an initializer, which a call may override.
    """

    def __init__(self, skeleton: bytes) -> None:
        self._skeleton = skeleton
        message = onnx.load_model_from_string(skeleton)
        graph = message.graph
        initialized = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
        has_defaults = message.ir_version >= _FIRST_IR_WITH_DEFAULTS
        self.inputs = [_node_arg(x) for x in graph.input if x.name not in initialized]
        self.defaults = {x.name: _copied(x) for x in graph.input if x.name in initialized and has_defaults}
        self.overridable = [*map(_node_arg, self.defaults.values())]
        self._declared_outputs = [*map(_node_arg, graph.output)]
        self.metadata = ModelMetadata(
            producer_name=message.producer_name,
            graph_name=graph.name,
            domain=message.domain,
            description=message.doc_string,
            graph_description=graph.doc_string,
            version=message.model_version if message.HasField("model_version") else 2**63 - 1,
            custom_metadata_map={entry.key: entry.value for entry in message.metadata_props},
        )

    @functools.cached_property
    def outputs(self) -> list[NodeArg]:
        """The outputs as they are declared, with what shape inference can add, as in ONNX Runtime."""
        declared = self._declared_outputs
        if not all(x.shape and all(isinstance(dim, int) for dim in x.shape) for x in declared):
            with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
                inferred = shape_inference.infer_shapes(self._skeleton).graph.output
                return [_completed(x, _node_arg(other)) for x, other in zip(declared, inferred, strict=True)]
        return declared


def _copied(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Copy a part of a message, which would otherwise keep the whole of it in memory."""
    copy = onnx.ValueInfoProto()
    copy.CopyFrom(value)
    return copy


def _completed(declared: NodeArg, inferred: NodeArg) -> NodeArg:
    def is_invented(dim: int | str | None) -> bool:
        return isinstance(dim, str) and dim not in declared.shape and bool(_INVENTED_NAME.fullmatch(dim))

    return NodeArg(declared.name, inferred.type, [None if is_invented(dim) else dim for dim in inferred.shape])


def _node_arg(value: onnx.ValueInfoProto) -> NodeArg:
    return NodeArg(value.name, _type_name(value.type), [*map(_dimension, value.type.tensor_type.shape.dim)])


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    element_type = kind.tensor_type.elem_type
    is_known = element_type in TensorProto.DataType.values()
    return f"tensor({TensorProto.DataType.Name(element_type).lower() if is_known else 'undefined'})"


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
