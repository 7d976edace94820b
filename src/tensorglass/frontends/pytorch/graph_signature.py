"""Reads an exported program's signature: which nodes are its arguments, weights, mutations and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.assumptions import guards_of, shape_environment
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.weights.lazy import LazyTensor

MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def is_traced(x: Any) -> bool:
    """Whether `x` is a tensor or a symbolic number, as opposed to a constant that tracing bakes into the graph."""
    return isinstance(x, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """List the placeholders that stand for the caller's arguments."""
    return [node for node, spec in _input_specs(program).items() if spec.kind is InputKind.USER_INPUT]


def read_parameters(
    program: ExportedProgram, positional: Sequence[str], constants: Mapping[int, Any]
) -> tuple[Parameters, list[fx.Node]]:
    """Return the pytrees of the model's arguments by name, and the placeholders of their traced leaves, in order.

    `positional` names the leading positional arguments. Any further ones are called `args[n]`. `constants` has
    the leaves that were hidden from export, by their position.
    """
    leaves = [node if is_traced(node.meta["val"]) else node.meta["val"] for node in user_inputs(program)]
    leaves = [constants.get(position, leaf) for position, leaf in enumerate(leaves)]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    names = [*positional, *(f"args[{n}]" for n in range(len(positional), len(args)))]
    by_name = dict(zip(names, args, strict=False)) | kwargs
    arguments: list[fx.Node] = []
    trees = {name: PyTree.of(value, lambda x: isinstance(x, fx.Node), arguments) for name, value in by_name.items()}
    return Parameters(trees, tuple(names)), arguments


def read_outputs(program: ExportedProgram, result: PyTree | None) -> tuple[PyTree, list[Any]]:
    """Return the pytree of the model's result, and the graph's outputs that are its leaves.

    `result` is that pytree if it is already known. Otherwise it comes from the program's own output spec.
    """
    outputs = [value for value, spec in _output_specs(program) if spec.kind is OutputKind.USER_OUTPUT]
    if result is not None:
        return result, outputs
    leaves = [x.meta["val"] if isinstance(x, fx.Node) else x for x in outputs]
    result = PyTree.of(pytree.tree_unflatten(leaves, program.call_spec.out_spec), is_traced, [])
    return result, [x for x in outputs if isinstance(x, fx.Node) and is_traced(x.meta["val"])]


def read_roles(program: ExportedProgram, parameters: Parameters, arguments: list[fx.Node], outputs: list[Any]) -> Roles:
    """Name and classify a functional program's placeholders, and collect its mutations and export's shape guards."""
    placeholders = _input_specs(program)
    weights, weight_names = _read_weights(program)
    names = dict(zip(arguments, parameters.paths(), strict=True)) | weight_names
    by_target = {spec.target or node.name: node for node, spec in placeholders.items()}
    updates = {by_target[spec.target]: value for value, spec in _output_specs(program) if spec.kind in MUTATIONS}
    environment = shape_environment([node.meta["val"] for node in arguments])
    return Roles(
        names=names,
        arguments=arguments,
        weights=weights,
        fixed={node: node.meta.get("val") for node in placeholders if node not in names},
        updates=updates,
        outputs=outputs,
        guards=guards_of(environment) if environment else {},
    )


def weights_in(program: ExportedProgram) -> dict[fx.Node, Tensor]:
    """Map each placeholder that is a parameter, a buffer or a constant to its tensor."""
    tensors: dict[str, Any] = {**program.constants, **program.state_dict}
    return {node: tensors[spec.target] for node, spec in _input_specs(program).items() if spec.kind in _WEIGHT_KINDS}


def _read_weights(program: ExportedProgram) -> tuple[dict[fx.Node, Tensor], dict[fx.Node, str]]:
    """Return the tensor and the name of each placeholder that is a weight. Tied weights get the same name."""
    weights = weights_in(program)
    specs = _input_specs(program)
    names: dict[fx.Node, str] = {}
    first_names: dict[Any, str] = {}
    for node, x in weights.items():
        spec = specs[node]
        if not (x.is_cpu or x.is_cuda):
            raise CaptureError(f"The weight '{spec.target}' is on {x.device}. Move the model with .cpu().")
        identity: Any = id(x)
        if isinstance(x, LazyTensor):
            identity = id(x.stored)
        elif x.layout is torch.strided:
            identity = (x.data_ptr(), x.dtype, x.shape, x.stride())
        names[node] = first_names.setdefault(identity, spec.target)
    return weights, names


def _input_specs(program: ExportedProgram) -> dict[fx.Node, Any]:
    """Map each placeholder to its `InputSpec`."""
    return dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))


def _output_specs(program: ExportedProgram) -> list[tuple[Any, Any]]:
    """Pair each value that the graph returns with its `OutputSpec`."""
    return list(zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True))
