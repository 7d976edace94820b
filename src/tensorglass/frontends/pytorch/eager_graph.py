"""Wires an exported program up to an engine's arguments and weights, so that PyTorch can run it for the engine."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from tensorglass.frontends.pytorch.graph_signature import MUTATIONS
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.runtime.pytorch.eager_graph import EagerGraph, Placeholder


def eager_graph_of(original: ExportedProgram, functional: ExportedProgram, roles: Roles) -> EagerGraph:
    """Make `original` callable with an engine's arguments and weights.

    `functional` is its functionalized form, whose placeholders `roles` describes. The two are matched by name.
    """
    functional_names = map(_input_name, functional.graph_signature.input_specs)
    functional_nodes = dict(zip(functional_names, functional.graph.find_nodes(op="placeholder"), strict=True))
    names = [_input_name(spec) for spec in original.graph_signature.input_specs]
    placeholders = []
    for name in names:
        node: Any = functional_nodes.get(name)
        argument = roles.arguments.index(node) if node in roles.arguments else None
        placeholders.append(Placeholder(argument, roles.names.get(node), roles.fixed.get(node)))

    specs = list(enumerate(original.graph_signature.output_specs))
    results = original.graph.output_node().args[0]
    updates = {n: names.index(spec.target) for n, spec in specs if spec.kind in MUTATIONS}
    outputs = [n for n, spec in specs if spec.kind is OutputKind.USER_OUTPUT and isinstance(results[n], fx.Node)]
    return EagerGraph(original.graph_module, placeholders, updates, outputs)


def _input_name(spec: Any) -> Any:
    return spec.target or spec.arg.name
