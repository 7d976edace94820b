"""Links each named tensor to the steps that compute it, by following nodes and buffers rather than names."""

import itertools
from collections import defaultdict

from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.placements import written_by
from tensorglass.ir.graph import Node
from tensorglass.program.program import HostStep, Program, Step


def is_listed(step: Step) -> bool:
    """Tell whether the page lists a step. It leaves out the host steps that only pass values along."""
    return not isinstance(step, HostStep) or bool(step.reason) or step.is_library


def listed_steps_behind(program: Program, number: int) -> list[int]:
    """Give the step `number` if it is listed, and else the nearest listed steps whose results it passes along."""
    if is_listed(program.steps[number]):
        return [number]
    needed = {written_by(program.steps[number])}
    found = []
    for earlier in range(number, -1, -1):
        step = program.steps[earlier]
        if written_by(step) in needed:
            needed.remove(written_by(step))
            if is_listed(step):
                found.append(earlier)
            else:
                needed.update(step.buffers[1:])
        if not needed:
            break
    return found[::-1]


def steps_by_tensor(locator: TensorLocator) -> dict[str, list[int]]:
    """Give the numbers of the listed steps that compute each tensor, in order.

    A stored tensor has the step that finishes it, and a fused one each step that it is fused into. An input has the
    steps that read it. A constant that no step uses, such as a shape in an ONNX model, has none.
    """
    program = locator.program
    nodes = locator.graph.nodes
    writers = {nodes[n]: placement.steps - 1 for n, placement in program.values.items() if placement.steps}
    # An output that is a view has no placement of its own, though a step copies it to the caller's tensor.
    last_writers = {written_by(step): number for number, step in enumerate(program.steps)}
    for node, buffer in zip(locator.graph.outputs, program.outputs, strict=True):
        if buffer in last_writers:
            writers.setdefault(node, last_writers[buffer])

    earliest = _earliest_steps(nodes, writers)
    varying = _dependents(nodes, locator.graph.inputs)
    steps: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(nodes):
        if node in writers:
            steps[node] = {writers[node]}
        elif steps[node]:
            steps[node] = {_step_with(node, program, earliest[node], user) for user in steps[node]}
        elif node in varying:
            # A pattern replaced its users, as one attention replaces two matmuls and a softmax, and took its source.
            later = range(earliest[node], len(program.steps))
            steps[node] = set(itertools.islice((n for n in later if node.sources[0] in program.steps[n].sources), 1))
        for operand in node.inputs:
            steps[operand] |= steps[node]
    # An operator may take several steps, of which only the first reads the input.
    for node, buffer in zip(locator.graph.inputs, program.inputs, strict=True):
        readers = {number for number, step in enumerate(program.steps) if buffer in step.buffers[1:]}
        if readers and all(is_listed(program.steps[number]) for number in readers):
            steps[node] = readers

    return {
        name: sorted({listed for n in steps[alias.node] for listed in listed_steps_behind(program, n)})
        for name, alias in locator.tensors.items()
    }


def _dependents(nodes: list[Node], roots: list[Node]) -> set[Node]:
    """Find the nodes that depend on any of `roots`, with those themselves."""
    found = set(roots)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _earliest_steps(nodes: list[Node], writers: dict[Node, int]) -> dict[Node, int]:
    """Give the first step that could compute each node, which follows those that store its operands."""
    earliest: dict[Node, int] = {}
    for node in nodes:
        earliest[node] = max((writers[x] + 1 if x in writers else earliest[x] for x in node.inputs), default=0)
    return earliest


def _step_with(node: Node, program: Program, earliest: int, user: int) -> int:
    """Find the step that computes an unstored node, given the step that finishes one of its users.

    Usually that is the same step. But a user may take several, as a quantized matmul does, and then it is the last of
    them that has the node's operator.
    """
    for number in range(user, earliest - 1, -1):
        if node.sources[0] in program.steps[number].sources:
            return number
    return user
