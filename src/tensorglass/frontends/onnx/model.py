"""Reads an ONNX model into plain data. The protobuf message is let go, since it holds a copy of every weight."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator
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
from tensorglass.frontends.onnx.skeleton import strip_weights, stub_name
from tensorglass.frontends.onnx.sub_byte import pack_rows
from tensorglass.frontends.onnx.tensors import our_dtype, read_tensor
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.types import TensorType
from tensorglass.system.files import FileKind, recognise
from tensorglass.system.pages import Pages, needing_memory

MAX_NODES = 50_000
MAX_NESTING = 16
MAX_RANK = 32
MAX_FILE_BYTES = 2**31 - 1  # Protobuf's own limit.
# A tensor up to this size stays with its node. A larger one is a weight, which need not be kept twice.
MAX_INLINE_ELEMENTS = 256


@dataclass(frozen=True, eq=False)
class OnnxConstant:
    """An initializer or a tensor attribute. With no `array`, its elements are in the model's `weights`, by name."""

    name: str
    type: TensorType
    array: NDArray[Any] | None


@dataclass(frozen=True)
class AttributeReference:
    """An attribute in a function's body that takes the value of the call's attribute `name`."""

    name: str


@dataclass(frozen=True)
class Operation:
    """One node of an ONNX graph. `kind` is its operator, and `scope` the path of the module that it came from.

    An attribute that we can't hold is the `Unsupported` that says why. `message` is the serialized node, which a
    schema needs to build a function body for it.
    """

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
        """The operator's name, with its domain unless that is the standard one."""
        return f"{self.domain}.{self.kind}".lstrip(".")

    @property
    def display_name(self) -> str:
        """The node's name for messages, which is that of its first output if it has none."""
        return self.name or "".join(self.outputs[:1])

    @property
    def function_key(self) -> tuple[str, str, str]:
        """The key in `OnnxModel.functions` of the function that this node calls, if it calls one."""
        return self.domain, self.kind, self.overload


@dataclass(frozen=True)
class OnnxGraph:
    """A main graph, a branch or a function's body. Only a function has `opsets`, and `defaults` for attributes."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    constants: dict[str, OnnxConstant | Unsupported] = field(default_factory=dict)
    opsets: dict[str, int] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)

    def all_operations(self) -> Iterator[Operation]:
        """Yield every operation, including those in nested graphs."""
        for operation in self.operations:
            yield operation
            for inner in operation.attributes.values():
                if isinstance(inner, OnnxGraph):
                    yield from inner.all_operations()


@dataclass(frozen=True)
class DeclaredInput:
    """An input as the model declares it.

    Each dimension is a number, a name or None for unknown. `element_type` is zero if the input is not a tensor.
    """

    name: str
    element_type: int
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class OnnxModel:
    """A whole model: its inputs, main graph, operator set versions by domain, local functions and large tensors.

    Compiling takes each tensor out of `weights` once it is packed, and `weight_names` still lists them all.
    `skeleton` is the serialized model without them.
    """

    name: str
    inputs: tuple[DeclaredInput, ...]
    body: OnnxGraph
    opsets: dict[str, int]
    functions: dict[tuple[str, str, str], OnnxGraph]
    weights: dict[str, NDArray[Any]]
    weight_names: frozenset[str]
    skeleton: bytes = field(repr=False)


@tracing.span(Kind.COMPILE, "read the ONNX model")
@needing_memory("read the ONNX model")
def read_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto, folder: str | None = None) -> OnnxModel:
    """Read a model from a path, a file's bytes or a `ModelProto`. Raises `FileError` if it is damaged.

    `folder` has the external data of a model that is not given by its path.
    """
    message = read_message(source)
    if isinstance(source, str | os.PathLike):
        return _convert(os.path.basename(source), message, ProtoReader(Path(source)))
    reader = ProtoReader(Path(folder, "model.onnx") if folder else None)
    return _convert(_text(message.graph.name) or "an ONNX model", message, reader)


def read_message(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> onnx.ModelProto:
    """Give a model as a message that the caller may change. External data is not read."""
    if isinstance(source, str | os.PathLike):
        return _parse(os.fspath(source))
    if isinstance(source, bytes):
        return _parse_bytes(source, "The model", recognise(source[:32]))
    message = onnx.ModelProto()
    message.CopyFrom(source)
    return message


def read_skeleton(name: str, skeleton: bytes, weights: Collection[str]) -> OnnxModel:
    """Read a model again from its `skeleton`. The caller holds its weights, and `weights` are their names."""
    model = _convert(name, onnx.load_model_from_string(skeleton), ProtoReader(None, has_stubs=True))
    if lacking := model.weight_names.difference(weights):
        raise ValueError(f"it lacks the weight '{min(lacking)}'")
    return model


def _convert(name: str, message: onnx.ModelProto, reader: ProtoReader) -> OnnxModel:
    """Convert a message, which is left as the model's skeleton."""
    graph = message.graph
    if not message.opset_import or not graph.output:
        lacking = "operator set" if graph.output else "graph with outputs"
        raise FileError(f"'{name}' is truncated, or is not an ONNX model: it has no {lacking}.")
    body = reader.graph(graph)
    functions = {(_domain(f.domain), _text(f.name), _text(f.overload)): reader.function(f) for f in message.functions}
    inputs = tuple(declared_input(x) for x in graph.input if _text(x.name) not in body.constants)
    if len({x.name for x in inputs}) < len(inputs):
        raise FileError(f"'{name}' is damaged: two of its inputs have one name.")
    strip_weights((tensor, x.name, x.array) for tensor, x in reader.tensors)
    return OnnxModel(
        name=name,
        inputs=inputs,
        body=body,
        opsets=_opsets(message.opset_import),
        functions=functions,
        weights=reader.weights,
        weight_names=frozenset(x.name for _, x in reader.tensors if x.array is None),
        skeleton=message.SerializeToString(),
    )


def _parse(path: str) -> onnx.ModelProto:
    """Parse the file at `path`, or raise a `FileError` that says what it is instead of a model."""
    if not os.path.isfile(path):
        hint = "" if path.endswith(".onnx") else " A string is taken as an ONNX model's path."
        raise FileError(f"There is no file '{path}'.{hint}")
    try:
        with open(path, "rb") as file:
            kind = recognise(file.read(32))
            may_be_onnx = kind in (None, FileKind.ONNX)
            size = os.fstat(file.fileno()).st_size
            file.seek(0)
            data = file.read() if may_be_onnx and size <= MAX_FILE_BYTES else None
    except OSError as error:
        raise FileError(f"Can't read '{path}': {error.strerror}.") from None
    if data is None:
        advice = " It is compiled already, and need only be loaded." if kind is FileKind.ENGINE else ""
        problem = "larger than protobuf's 2 GiB" if may_be_onnx else kind
        raise FileError(f"'{path}' is not an ONNX model: it is {problem}.{advice}")
    return _parse_bytes(data, f"'{path}'", kind)


def _parse_bytes(data: bytes, subject: str, kind: FileKind | None) -> onnx.ModelProto:
    """Parse a file's contents, whose first bytes were recognised as `kind`. An error starts with `subject`."""
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        Pages(2 * len(data))  # Protobuf raises the same error when it runs out of memory, which this tells apart.
        problem = "is truncated, damaged or nested too deeply" if kind else "is not an ONNX model, or is damaged"
        raise FileError(f"{subject} {problem}: it can't be parsed.") from None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in imports}


def _text(value: str | bytes) -> str:
    """Decode a protobuf string, which arrives as bytes if it is not valid UTF-8. Distinct names stay distinct."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def declared_input(value: onnx.ValueInfoProto) -> DeclaredInput:
    tensor_type = value.type.tensor_type
    dims = tensor_type.shape.dim
    if len(dims) > MAX_RANK:
        raise FileError(f"The input '{value.name}' has {len(dims)} dimensions, past the limit of {MAX_RANK}.")
    shape = tuple(map(_dimension, dims)) if tensor_type.HasField("shape") else None
    return DeclaredInput(_text(value.name), tensor_type.elem_type, shape)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Some exporters write -1 for a size that is unknown.
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return _text(dim.dim_param) or None


class ProtoReader:
    """A converter from protobuf graphs, functions and attributes to plain data, which limits their size and nesting.

    It collects large tensors in `weights`, unless `inline` keeps every one with its node. `path` is the model's.
    With `has_stubs` the message is a skeleton, whose weights are held elsewhere.
    """

    def __init__(self, path: Path | None, inline: bool = False, has_stubs: bool = False) -> None:
        self.path = path
        self.inline = inline
        self.weights: dict[str, NDArray[Any]] = {}
        self.tensors: list[tuple[onnx.TensorProto, OnnxConstant]] = []
        self._has_stubs = has_stubs
        self._names: set[str] = set()
        self._node_count = 0
        self._nesting = 0

    def graph(self, graph: onnx.GraphProto) -> OnnxGraph:
        operations = self._operations(graph.node)
        constants = {_text(x.name): self._constant(x, _text(x.name)) for x in graph.initializer}
        constants |= {
            _text(x.values.name): Unsupported("a sparse tensor has no kernels") for x in graph.sparse_initializer
        }
        return OnnxGraph(
            inputs=tuple(_text(x.name) for x in graph.input),
            outputs=tuple(_text(x.name) for x in graph.output),
            operations=operations,
            constants=constants,
        )

    def function(self, function: onnx.FunctionProto) -> OnnxGraph:
        defaults = {_text(x.name): self.attribute(x) for x in function.attribute_proto}
        return OnnxGraph(
            inputs=tuple(map(_text, function.input)),
            outputs=tuple(map(_text, function.output)),
            operations=self._operations(function.node),
            opsets=_opsets(function.opset_import),
            defaults=defaults,
        )

    def _operations(self, nodes: Any) -> tuple[Operation, ...]:
        self._node_count += len(nodes)
        if self._node_count > MAX_NODES:
            raise FileError(f"The model has more than {MAX_NODES:,} nodes, which is the limit.")
        if self._nesting > MAX_NESTING:
            raise FileError(f"The model's graphs are nested more than {MAX_NESTING} deep, which is the limit.")
        self._nesting += 1
        operations = tuple(map(self._operation, nodes))
        self._nesting -= 1
        return _sorted_topologically(operations)

    def _operation(self, node: onnx.NodeProto) -> Operation:
        """Convert one node, and keep a serialized copy without the attributes that may hold weights."""
        first_output = _text(next(iter(node.output), ""))
        attributes = {_text(x.name): self.attribute(x, first_output) for x in node.attribute}
        bare = onnx.NodeProto(op_type=_text(node.op_type), input=map(_text, node.input), output=map(_text, node.output))
        if node.op_type != "Constant":
            bare.attribute.extend(x for x in node.attribute if not x.HasField("g"))
        return Operation(
            kind=_text(node.op_type),
            domain=_domain(node.domain),
            name=_text(node.name),
            inputs=tuple(map(_text, node.input)),
            outputs=tuple(map(_text, node.output)),
            attributes=attributes,
            overload=_text(node.overload),
            scope=_module_path(node),
            message=bare.SerializeToString(),
        )

    def attribute(self, attribute: AttributeProto, output: str = "") -> Any:
        """Convert an attribute to a Python value. A large tensor becomes a weight named `output`, after its node's."""
        if attribute.ref_attr_name:
            return AttributeReference(_text(attribute.ref_attr_name))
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
        if attribute.type not in plain:
            return Unsupported(f"the type of its '{attribute.name}' has no kernels")
        return plain[attribute.type]()

    def _constant(self, tensor: onnx.TensorProto, name: str) -> OnnxConstant | Unsupported:
        """Read a tensor under a unique name, or return the `Unsupported` that says why its type has no kernels."""
        try:
            constant = self._read_constant(tensor, name)
        except Unsupported as refusal:
            return Unsupported(str(refusal))
        self.tensors.append((tensor, constant))
        return constant

    def _read_constant(self, tensor: onnx.TensorProto, name: str) -> OnnxConstant:
        if self._has_stubs and (stub := stub_name(tensor)) is not None:
            self._names.add(stub)
            return OnnxConstant(stub, TensorType(tuple(tensor.dims), our_dtype(tensor.data_type)), None)
        array = read_tensor(tensor, self.path)
        if name and name in self._names:  # Two branches may use one name.
            name += f"#{len(self._names)}"
        self._names.add(name)
        tensor_type = TensorType(array.shape, our_dtype(tensor.data_type))
        if self.inline or array.size <= MAX_INLINE_ELEMENTS:
            return OnnxConstant("" if self.inline else name, tensor_type, array)
        self.weights[name] = pack_rows(array, tensor_type.dtype.bits) if tensor_type.dtype.is_sub_byte else array
        return OnnxConstant(name, tensor_type, None)


def _names_read(operation: Operation) -> Iterator[str]:
    """Yield the names that `operation` reads: its inputs, and what the graphs in it take from outside themselves."""
    yield from operation.inputs
    for body in operation.attributes.values():
        if isinstance(body, OnnxGraph):
            local = {*body.inputs, *body.constants, *(name for x in body.operations for name in x.outputs)}
            read = [*(name for x in body.operations for name in _names_read(x)), *body.outputs]
            yield from (name for name in read if name not in local)


def _sorted_topologically(operations: tuple[Operation, ...]) -> tuple[Operation, ...]:
    """Put each operation after those that it reads, since some converters append nodes. A valid order is kept.

    In a cycle, some operation still comes before its operand, and importing it reports that.
    """
    producers: dict[str, int] = {}
    for position, operation in enumerate(operations):
        for name in filter(None, operation.outputs):
            producers.setdefault(name, position)
    ordered = []
    visited = set()
    for root in range(len(operations)):
        if root in visited:
            continue
        visited.add(root)
        stack = [(root, _names_read(operations[root]))]
        while stack:
            position, unread = stack[-1]
            needed = next((producers[x] for x in unread if x in producers and producers[x] not in visited), None)
            if needed is None:
                ordered.append(operations[position])
                stack.pop()
            else:
                visited.add(needed)
                stack.append((needed, _names_read(operations[needed])))
    return tuple(ordered)


def _module_path(node: onnx.NodeProto) -> str:
    """Find the path of the module that a node came from, where PyTorch's exporters left it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # The value is the text of a Python list: the enclosing modules' paths, and last the node's own name.
            modules = _text(entry.value).split("'")[1:-2:2]
            return modules[-1] if modules else ""
    name = _text(node.name)
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""
