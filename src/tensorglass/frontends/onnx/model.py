"""An ONNX model as plain data. The protobuf message is let go, since it holds a copy of every weight."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import AttributeProto

from tensorglass.errors import FileError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.onnx.tensors import our_dtype, read_tensor
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.types import TensorType
from tensorglass.system.files import recognise

MAX_NODES, MAX_NESTING, MAX_RANK = 50_000, 16, 32
MAX_FILE_BYTES = 2**31 - 1  # Protobuf's own limit.
# A tensor up to this size stays with its node. A larger one is a weight, which need not be kept twice.
MAX_INLINE_ELEMENTS = 256


@dataclass(frozen=True, eq=False)
class Constant:
    """With no `array`, its elements are among the model's `weights`, under its name."""

    name: str
    type: TensorType
    array: NDArray[Any] | None


@dataclass(frozen=True)
class Reference:
    """In a function's body, stands for an attribute of the call."""

    name: str


@dataclass(frozen=True)
class Operation:
    """An attribute that we can't hold is the `Unsupported` that says why. `message` is kept for function builders."""

    kind: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    overload: str = ""
    scope: str = ""
    message: bytes = field(default=b"", repr=False)

    @property
    def title(self) -> str:
        return f"{self.domain}.{self.kind}".lstrip(".")


@dataclass(frozen=True)
class Body:
    """A graph's or a function's. A function has its own `opsets`, and `defaults` for its attributes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    constants: dict[str, Constant | Unsupported] = field(default_factory=dict)
    opsets: dict[str, int] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)

    def all_operations(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for inner in operation.attributes.values():
                yield from inner.all_operations() if isinstance(inner, Body) else ()


@dataclass(frozen=True)
class Declared:
    """An input. Each dimension is a number, a name or unknown. `element_type` is zero for what is no tensor."""

    name: str
    element_type: int
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class OnnxModel:
    name: str
    inputs: tuple[Declared, ...]
    body: Body
    opsets: dict[str, int]
    functions: dict[tuple[str, str, str], Body]
    weights: dict[str, NDArray[Any]]


@tracing.span(Kind.COMPILE, "read the ONNX model")
def read_model(source: str | os.PathLike[str] | onnx.ModelProto) -> OnnxModel:
    if isinstance(source, onnx.ModelProto):
        name, message, path = source.graph.name or "an ONNX model", source, None
    else:
        name, message, path = os.path.basename(source), _parse(os.fspath(source)), Path(source)
    graph, reader = message.graph, Converter(path)
    if not message.opset_import or not graph.output:
        lacking = "operator set" if graph.output else "graph with outputs"
        raise FileError(f"'{name}' is truncated, or is not an ONNX model: it has no {lacking}.")
    body = reader.graph(graph)
    functions = {(_domain(f.domain), f.name, f.overload): reader.function(f) for f in message.functions}
    inputs = tuple(_declared(x) for x in graph.input if x.name not in body.constants)
    if len({x.name for x in inputs}) < len(inputs):
        raise FileError(f"'{name}' is damaged: two of its inputs have one name.")
    return OnnxModel(name, inputs, body, _opsets(message.opset_import), functions, reader.weights)


def _parse(path: str) -> onnx.ModelProto:
    if not os.path.isfile(path):
        hint = "" if path.endswith(".onnx") else " A string is taken as an ONNX model's path."
        raise FileError(f"There is no file '{path}'.{hint}")
    try:
        with open(path, "rb") as file:
            kind, size = recognise(file.read(32)), os.fstat(file.fileno()).st_size
            file.seek(0)
            data = file.read() if kind in (None, "an ONNX model") and size <= MAX_FILE_BYTES else None
    except OSError as error:
        raise FileError(f"Can't read '{path}': {error.strerror}.") from None
    if data is None:
        advice = " It is compiled already, and need only be loaded." * (kind == "a Tensorglass engine")
        problem = "larger than protobuf's 2 GiB" if kind in (None, "an ONNX model") else kind
        raise FileError(f"'{path}' is not an ONNX model: it is {problem}.{advice}")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        problem = "is truncated, damaged or nested too deeply" if kind else "is not an ONNX model, or is damaged"
        raise FileError(f"'{path}' {problem}: it can't be parsed.") from None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in imports}


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type.tensor_type
    # Some exporters write -1 for a size that is unknown.
    dims = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else _text(d.dim_param) or None
        for d in kind.shape.dim
    )
    if len(kind.shape.dim) > MAX_RANK:
        raise FileError(f"The input '{value.name}' has {len(kind.shape.dim)} dimensions, past the limit of {MAX_RANK}.")
    return Declared(_text(value.name), kind.elem_type, tuple(dims) if kind.HasField("shape") else None)


class Converter:
    def __init__(self, path: Path | None, inline: bool = False) -> None:
        self.path, self.inline = path, inline
        self.weights: dict[str, NDArray[Any]] = {}
        self._names: set[str] = set()
        self._nodes = self._depth = 0

    def graph(self, graph: onnx.GraphProto) -> Body:
        operations = self._operations(graph.node)
        constants = {_text(x.name): self._constant(x, _text(x.name)) for x in graph.initializer}
        constants |= {x.values.name: Unsupported("a sparse tensor has no kernels") for x in graph.sparse_initializer}
        inputs, outputs = (tuple(_text(x.name) for x in values) for values in (graph.input, graph.output))
        return Body(inputs, outputs, operations, constants)

    def function(self, function: onnx.FunctionProto) -> Body:
        defaults = {x.name: self.attribute(x) for x in function.attribute_proto}
        operations = self._operations(function.node)
        return Body(
            tuple(function.input), tuple(function.output), operations, {}, _opsets(function.opset_import), defaults
        )

    def _operations(self, nodes: Any) -> tuple[Operation, ...]:
        self._nodes += len(nodes)
        if self._nodes > MAX_NODES:
            raise FileError(f"The model has more than {MAX_NODES:,} nodes, which is the limit.")
        if self._depth > MAX_NESTING:
            raise FileError(f"The model's graphs are nested more than {MAX_NESTING} deep, which is the limit.")
        self._depth += 1
        operations = tuple(map(self._operation, nodes))
        self._depth -= 1
        return operations

    def _operation(self, node: onnx.NodeProto) -> Operation:
        attributes = {_text(x.name): self.attribute(x, _text(next(iter(node.output), ""))) for x in node.attribute}
        bare = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        bare.attribute.extend(x for x in node.attribute if node.op_type != "Constant" and not x.HasField("g"))
        inputs, outputs = (tuple(map(_text, names)) for names in (node.input, node.output))
        kind, domain, name = map(_text, (node.op_type, _domain(node.domain), node.name))
        return Operation(
            kind, domain, name, inputs, outputs, attributes, node.overload, _scope(node), bare.SerializeToString()
        )

    def attribute(self, attribute: AttributeProto, output: str = "") -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type == AttributeProto.TENSOR:
            return self._constant(attribute.t, "" if np.prod(attribute.t.dims) <= MAX_INLINE_ELEMENTS else output)
        if attribute.type == AttributeProto.GRAPH:
            return self.graph(attribute.g)
        plain: dict[int, Callable[[], Any]] = {
            AttributeProto.FLOAT: lambda: attribute.f,
            AttributeProto.INT: lambda: attribute.i,
            AttributeProto.STRING: lambda: _text(attribute.s),
            AttributeProto.FLOATS: lambda: list(attribute.floats),
            AttributeProto.INTS: lambda: list(attribute.ints),
            AttributeProto.STRINGS: lambda: list(map(_text, attribute.strings)),
        }
        return plain.get(attribute.type, lambda: Unsupported(f"the type of its '{attribute.name}' has no kernels"))()

    def _constant(self, tensor: onnx.TensorProto, name: str) -> Constant | Unsupported:
        try:
            array = read_tensor(tensor, self.path)
        except Unsupported as refusal:
            return Unsupported(str(refusal))
        name += f"#{len(self._names)}" * (name in self._names and bool(name))  # Two branches may use one name.
        self._names.add(name)
        kind = TensorType(array.shape, our_dtype(tensor.data_type))
        if self.inline or array.size <= MAX_INLINE_ELEMENTS:
            return Constant("" if self.inline else name, kind, array)
        self.weights[name] = array
        return Constant(name, kind, None)


def _scope(node: onnx.NodeProto) -> str:
    """The path of the module that a node came from, where PyTorch's exporters left it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return next(reversed(_text(entry.value).split("'")[1:-2:2]), "")
    name = _text(node.name)
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""
