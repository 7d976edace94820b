"""A graph on its way to running: compiled, with its weights prepared."""

from collections.abc import Mapping
from typing import Any

from tensorglass.compiler.pipeline import compile_cached
from tensorglass.compiler.targets import AnyTarget
from tensorglass.engine.instance import Instance, make_runner
from tensorglass.ir.graph import Graph
from tensorglass.memory.views import view
from tensorglass.options import Options
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.native.weights import prepare_weights
from tensorglass.runtime.tensors import TensorAdapter
from tensorglass.system.pages import Pages
from tensorglass.weights.store import state_locations


class Compilation:
    def __init__(
        self,
        model: str,
        graph: Graph,
        signature: Signature,
        target: AnyTarget,
        options: Options,
        host: Host | None = None,
    ) -> None:
        self.model, self.graph, self.target, self.options = model, graph, target, options
        self.threads = options.thread_count()
        self.compiled = compile_cached(model, graph, signature, target, options)
        self.runner = make_runner(model, self.compiled.main, signature, host, options, target)

    def prepare(self, tensors: TensorAdapter, weights: Mapping[str, Any]) -> Pages:
        program, sources = self.compiled.prepare, []
        for buffer in (program.buffers[n] for n in program.inputs):
            tensors.validate(weight := weights[buffer.name], buffer.name, buffer.type.dtype, written=False)
            sources.append(tensors.conform(weight, buffer.type.dtype))
        return prepare_weights(self.compiled, [*map(tensors.address, sources)], self.threads, self.options.guard)

    def instance(self, tensors: TensorAdapter, weights: Mapping[str, Any]) -> Instance:
        """With a snapshot of `weights`, which hold the initial state too."""
        instance = self.instance_over(self.prepare(tensors, weights))
        for name, home in state_locations(self.compiled.main).items():
            instance.state[name][...] = view(tensors.conform(weights[name], home.type.dtype)).numpy()
        return instance

    def instance_over(self, weights: Pages) -> Instance:
        graph, state = self.graph, Pages(self.compiled.state_bytes).bytes
        return Instance(self.model, lambda: graph, self.runner, self.target, self.options, weights.bytes, state)
