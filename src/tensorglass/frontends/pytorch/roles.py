"""What the two ways of tracing tell the importer about a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx


@dataclass(frozen=True)
class Roles:
    """What the graph's placeholders and results are. A weight that is updated becomes the engine's state."""

    names: Mapping[fx.Node, str]
    arguments: list[fx.Node]
    weights: Mapping[fx.Node, Tensor]
    fixed: Mapping[fx.Node, Any]
    updates: Mapping[fx.Node, Any]
    outputs: list[Any]
    # PyTorch's expressions that must hold of a call's sizes, and its symbols' least values. Dynamo checks its own.
    assumed: Mapping[Any, str] = field(default_factory=dict)
    minimums: Mapping[Any, int] = field(default_factory=dict)
    # Arguments for which the trace holds only if they are row-major.
    row_major: frozenset[str] = frozenset()
