"""Recomputes values that fusion never stored, with kernels of its own. The production program is not touched."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.backends.cpu.isa import CpuTarget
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
        target: CpuTarget,
        options: Options,
    ) -> None:
        from tensorglass.compiler.compilation import Compilation  # Recording stored values needs no compiler.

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
        plain = replace(options, memory_limit=None, guard=None)
        compilation = Compilation(f"unstored values of {model}", graph, Signature((), ()), target, plain)
        self.given, self._types = given, [x.type for x in outputs]
        self._executable, self._threads = NativeExecutable(compilation.compiled.main), compilation.threads
        self._weights = compilation.prepare(NUMPY, {name: weights[name] for name in needed})

    def run(self, values: Mapping[Node, Array], sizes: dict[Symbol, int]) -> list[Array]:
        executable, inputs = self._executable, [np.ascontiguousarray(values[node]) for node in self.given]
        outputs = [np.empty([evaluate(n, sizes) for n in kind.shape], kind.dtype.numpy) for kind in self._types]
        addresses = [*map(NUMPY.address, (*inputs, *outputs))]
        frame = executable.begin(executable.layout(sizes, self._threads), self._weights.address, 0, addresses)
        executable.run(frame, 0, executable.steps)
        return outputs
