"""Runs an exported graph in PyTorch, for the calls that native code can't serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx


class Placeholder(NamedTuple):
    """What feeds one of the graph's inputs: the call's argument of that number, a weight, or a fixed value."""

    argument: int | None
    weight: str | None
    fixed: Any


@dataclass(frozen=True)
class EagerGraph:
    """A traced graph that PyTorch can run. It keeps no weight: the engine hands its own copies back."""

    module: fx.GraphModule
    placeholders: Sequence[Placeholder]
    updates: Mapping[int, int]  # For each result that is a new value of an input, that input's position.
    outputs: Sequence[int]  # The results that are the model's own.

    def __call__(self, arguments: Sequence[Any], weights: Mapping[str, Tensor]) -> list[Any]:
        inputs = [
            weights.get(x.weight or "", x.fixed) if x.argument is None else arguments[x.argument]
            for x in self.placeholders
        ]
        results = self.module(*inputs)
        for result, target in self.updates.items():
            inputs[target].copy_(results[result])
        return [results[n] for n in self.outputs]
