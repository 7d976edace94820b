"""The description of a traced graph's inputs and outputs, which both export and Dynamo hand to the importer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The role of each placeholder and result of an FX graph, and what tracing assumed of the arguments."""

    # The name of each argument and weight.
    names: Mapping[fx.Node, str]
    # The placeholders that each call supplies, in order.
    arguments: list[fx.Node]
    weights: Mapping[fx.Node, Tensor]
    # The other placeholders, whose values were fixed by tracing.
    fixed: Mapping[fx.Node, Any]
    # The new value of each placeholder that the model mutates. A weight that is updated becomes the engine's state.
    updates: Mapping[fx.Node, Any]
    outputs: list[Any]
    # SymPy expressions that a call's sizes must satisfy, each with where it arose. Dynamo checks its own.
    guards: Mapping[Any, str] = field(default_factory=dict)
    # The least values of the dynamic sizes, by symbol or by the name of a `Dim`.
    minimums: Mapping[Any, int] = field(default_factory=dict)
    # Arguments for which the trace holds only if they are row-major.
    row_major: frozenset[str] = frozenset()
    # The arguments that each call supplies with their axes permuted, each with that permutation.
    orders: Mapping[fx.Node, tuple[int, ...]] = field(default_factory=dict)
