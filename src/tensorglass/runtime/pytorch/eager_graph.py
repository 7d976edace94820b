"""Runs an exported graph in PyTorch, for the calls that native code can't serve."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from tensorglass.frontends.pytorch.roles import Roles

MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


class EagerGraph:
    """Runs the traced graph in PyTorch. It keeps no weight: the engine hands its own copies back."""

    def __init__(self, traced: ExportedProgram, functional: ExportedProgram, roles: Roles) -> None:
        self._module, signature = traced.graph_module, traced.graph_signature
        twins = dict(
            zip(
                map(_identify, functional.graph_signature.input_specs),
                functional.graph.find_nodes(op="placeholder"),
                strict=True,
            )
        )
        # For each placeholder: an argument's number, a weight's name, or a value that never changes.
        self._inputs: list[tuple[int | None, str | None, Any]] = []
        for spec in signature.input_specs:
            node = twins.get(_identify(spec))
            number = roles.arguments.index(node) if node in roles.arguments else None
            self._inputs.append((number, roles.names.get(node), roles.fixed.get(node)))  # type: ignore[arg-type]
        targets = [spec.target or spec.arg.name for spec in signature.input_specs]
        self._updates = {
            n: targets.index(s.target) for n, s in enumerate(signature.output_specs) if s.kind in MUTATIONS
        }
        results = traced.graph.output_node().args[0]
        self._outputs = [
            n
            for n, s in enumerate(signature.output_specs)
            if s.kind is OutputKind.USER_OUTPUT and isinstance(results[n], fx.Node)
        ]

    def __call__(self, arguments: Sequence[Any], weights: Mapping[str, Tensor]) -> list[Any]:
        inputs = [arguments[n] if n is not None else weights.get(name or "", fixed) for n, name, fixed in self._inputs]
        results = self._module(*inputs)
        for result, target in self._updates.items():
            inputs[target].copy_(results[result])
        return [results[n] for n in self._outputs]


def _identify(spec: Any) -> Any:
    return spec.target or spec.arg.name
