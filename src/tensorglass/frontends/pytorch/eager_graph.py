"""Wires an exported program up to an engine's arguments and weights, so that PyTorch can run it for the engine."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.runtime.pytorch.eager_graph import EagerGraph, Placeholder

MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


def eager_graph_of(traced: ExportedProgram, functional: ExportedProgram, roles: Roles) -> EagerGraph:
    """Make `traced` callable. `roles` describe the placeholders of `functional`, which is its functionalized twin."""
    twin_names = map(_name_of, functional.graph_signature.input_specs)
    twins = dict(zip(twin_names, functional.graph.find_nodes(op="placeholder"), strict=True))
    names = [_name_of(spec) for spec in traced.graph_signature.input_specs]
    placeholders = []
    for name in names:
        node: Any = twins.get(name)
        argument = roles.arguments.index(node) if node in roles.arguments else None
        placeholders.append(Placeholder(argument, roles.names.get(node), roles.fixed.get(node)))

    specs = list(enumerate(traced.graph_signature.output_specs))
    results = traced.graph.output_node().args[0]
    updates = {n: names.index(spec.target) for n, spec in specs if spec.kind in MUTATIONS}
    outputs = [n for n, spec in specs if spec.kind is OutputKind.USER_OUTPUT and isinstance(results[n], fx.Node)]
    return EagerGraph(traced.graph_module, placeholders, updates, outputs)


def _name_of(spec: Any) -> Any:
    return spec.target or spec.arg.name
