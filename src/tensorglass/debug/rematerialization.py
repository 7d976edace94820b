"""Recomputes values that fusion never stored, in a separately compiled program. The production one is not touched."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.backends.interface import Backend
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Input, Weight
from tensorglass.ir.sizes import Symbol, evaluate
from tensorglass.options import Options
from tensorglass.program.signature import Signature
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.tensors import NUMPY

Array = NDArray[Any]


class Rematerializer:
    """A compiled slice of the traced graph, which computes `targets` from the values of the `given` nodes.

    `computed` are the nodes in between, in topological order. A node may be both computed and given: its users then
    read the given value.
    """

    def __init__(
        self,
        model: str,
        computed: Sequence[Node],
        given: Sequence[Node],
        targets: Sequence[Alias],
        weights: Mapping[str, Array],
        backend: Backend,
        options: Options,
    ) -> None:
        # These are imported late because recording stored values needs no compiler.
        from tensorglass.compiler.driver import compile_without_weights
        from tensorglass.compiler.job import Job
        from tensorglass.frontends.imported import ImportedModel

        graph = _extract_subgraph(computed, given, targets)
        self.given = given
        self._output_types = [x.type for x in graph.outputs]
        name = f"unstored values of {model}"
        imported = ImportedModel(name, graph, Signature((), ()), weights, is_from_checkpoint=True)
        job = Job(replace(options, memory_limit=None, guard=None), backend)
        compiled, _ = compile_without_weights(imported, job)
        self._executable = NativeExecutable(compiled.programs.main)
        self._threads = options.thread_count()
        self._weights = compiled.prepare(weights)

    def run(self, values: Mapping[Node, Array], sizes: dict[Symbol, int]) -> list[Array]:
        """Compute the targets, in order, from the given nodes' `values` and a call's symbolic `sizes`."""
        executable = self._executable
        inputs = [np.ascontiguousarray(values[node]) for node in self.given]
        outputs = []
        for output_type in self._output_types:
            shape = [evaluate(n, sizes) for n in output_type.shape]
            outputs.append(np.empty(shape, output_type.dtype.numpy))
        addresses = [NUMPY.address(x) for x in (*inputs, *outputs)]
        layout = executable.layout(sizes, self._threads)
        frame = executable.begin(layout, self._weights.address, 0, addresses)
        executable.run(frame, 0, executable.steps)
        return outputs


def _extract_subgraph(computed: Sequence[Node], given: Sequence[Node], targets: Sequence[Alias]) -> Graph:
    """Copy the `computed` nodes into a new graph, whose inputs stand for `given` and whose outputs are `targets`."""
    g = GraphBuilder()
    inputs: dict[Node, Node] = {}
    for number, node in enumerate(given):
        g.sources = node.sources
        inputs[node] = g.add(Input(str(number), node.type))
    copies: dict[Node, Node] = {}
    for node in computed:
        g.sources = node.sources
        operands = [inputs.get(x) or copies[x] for x in node.inputs]
        copies[node] = g.add(node.op, *operands)
    outputs = [g.add(alias.view, copies[alias.node]) for alias in targets]
    weights = {x.op.name: Alias.of(x) for x in g.nodes if isinstance(x.op, Weight)}
    return Graph(g.nodes, list(inputs.values()), outputs, weights=weights)
