"""Attributes each layer of a comparison to its module, its source line and the kernels that compute it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.placements import same_memory, written_by
from tensorglass.ir.graph import Node
from tensorglass.program.program import KernelStep, Placement

# What follows a module's path in a tensor's name: which call of the module it is, and which of its outputs.
_CALL_AND_OUTPUT_SUFFIX = re.compile(r"(@\d+)?([:#]\d+)?$")


def steps_leading_to(locator: TensorLocator, placement: Placement, forced: Sequence[Placement]) -> list[int]:
    """List, in order, the kernel steps that compute `placement` from the nearest values that teacher forcing wrote."""
    program = locator.program
    forced_at = defaultdict(list)  # By the number of the step that they follow.
    for x in forced:
        forced_at[x.steps - 1].append(x.buffer)
    needed = same_memory(program, placement.buffer)
    found: list[int] = []
    for number in reversed(range(placement.steps)):
        # The first step found writes `placement` itself, and counts even though that is forced too.
        if found:
            needed.difference_update(*(same_memory(program, n) for n in forced_at[number]))
        step = program.steps[number]
        if written_by(step) not in needed:
            continue
        if isinstance(step, KernelStep):
            found.append(number)
            needed.update(*(same_memory(program, n) for n in step.buffers[1:]))
        else:
            needed.difference_update(step.buffers[:1])
    return found[::-1]


@dataclass(frozen=True)
class LayerOrigin:
    """Where a named tensor comes from, in the model's source and in the compiled program."""

    module: str
    file: str
    line: int
    kernels: tuple[str, ...]
    is_rematerialized: bool


class LayerOrigins:
    """Finds the origin of each named tensor, given the placements that teacher forcing overwrites."""

    def __init__(self, locator: TensorLocator, forced: Sequence[Placement]) -> None:
        self._locator = locator
        self._forced = forced
        # A model that was traced from Python has lines, and names tensors by module. ONNX names each value freely.
        self._names_are_paths = any(node.sources[0].line for node in locator.graph.nodes if node.sources)
        # For an unstored value, the stored one whose kernel has it fused in.
        self._fused_into: dict[Node, Placement] = {}
        for alias in locator.outputs.values():
            self._fused_into[alias.node] = locator.placement_of(alias) or Placement(0, alias.view)
        for node in reversed(locator.graph.nodes):
            stored = locator.placements[node] if locator.is_stored_by_call(node) else self._fused_into.get(node)
            if stored:
                self._fused_into |= dict.fromkeys(node.inputs, stored)

    def of(self, name: str) -> LayerOrigin:
        """Find the module, the source line and the kernels of the tensor with this name."""
        alias = self._locator.tensors[name]
        source = alias.node.sources[0]
        placement = self._locator.placement_of(alias)
        stored = placement or self._fused_into.get(alias.node)
        return LayerOrigin(
            module=self.module_of(name),
            file=source.file,
            line=source.line,
            kernels=self._kernels_leading_to(stored) if stored else (),
            is_rematerialized=placement is None,
        )

    def module_of(self, name: str) -> str:
        """Give the module that returns a tensor, or for one that is not named after a module, that computes it."""
        source = self._locator.tensors[name].node.sources[0]
        if name in self._locator.graph.names and source.line:
            return _CALL_AND_OUTPUT_SUFFIX.sub("", name)
        return source.module

    def owner_of(self, name: str) -> str:
        """Give the module under which a tensor belongs in the model's tree, or "" for the model's own."""
        if name not in self._locator.graph.names:
            return ""
        if self._names_are_paths:
            return _CALL_AND_OUTPUT_SUFFIX.sub("", name)
        return self._locator.tensors[name].node.sources[0].module

    def _kernels_leading_to(self, placement: Placement) -> tuple[str, ...]:
        steps = [self._locator.program.steps[n] for n in steps_leading_to(self._locator, placement, self._forced)]
        return tuple(step.symbol for step in steps if isinstance(step, KernelStep))
