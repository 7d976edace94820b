"""Recomputes values that fusion never stored, with kernels of its own. The production program is not touched."""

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
    """Computes `wanted` by the nodes `inside`. Wherever one of `given` is used, its given value is read instead."""

    def __init__(
        self,
        model: str,
        inside: Sequence[Node],
        given: Sequence[Node],
        wanted: Sequence[Alias],
        weights: Mapping[str, Array],
        backend: Backend,
        options: Options,
    ) -> None:
        # Recording stored values needs no compiler.
        from tensorglass.compiler.driver import compile_without_weights
        from tensorglass.compiler.job import Job
        from tensorglass.frontends.imported import ImportedModel

        g, inputs = GraphBuilder(), {}
        computed: dict[Node, Node] = {}
        for number, node in enumerate(given):
            g.sources = node.sources
            inputs[node] = g.add(Input(str(number), node.type))
        for node in inside:
            g.sources = node.sources
            computed[node] = g.add(node.op, *(inputs.get(x) or computed[x] for x in node.inputs))
        outputs = [g.add(at.view, computed[at.node]) for at in wanted]
        needed = {x.op.name: Alias.of(x) for x in g.nodes if isinstance(x.op, Weight)}
        graph = Graph(g.nodes, list(inputs.values()), outputs, weights=needed)
        name = f"unstored values of {model}"
        imported = ImportedModel(name, graph, Signature((), ()), weights, is_from_checkpoint=True)
        job = Job(replace(options, memory_limit=None, guard=None), backend)
        compiled, _ = compile_without_weights(imported, job)
        self.given = given
        self._types = [x.type for x in outputs]
        self._executable = NativeExecutable(compiled.programs.main)
        self._threads = options.thread_count()
        self._weights = compiled.prepare(weights)

    def run(self, values: Mapping[Node, Array], sizes: dict[Symbol, int]) -> list[Array]:
        executable, inputs = self._executable, [np.ascontiguousarray(values[node]) for node in self.given]
        outputs = [np.empty([evaluate(n, sizes) for n in kind.shape], kind.dtype.numpy) for kind in self._types]
        addresses = [*map(NUMPY.address, (*inputs, *outputs))]
        frame = executable.begin(executable.layout(sizes, self._threads), self._weights.address, 0, addresses)
        executable.run(frame, 0, executable.steps)
        return outputs
