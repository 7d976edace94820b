"""What the driver makes of a model: programs that are loaded, and have no weights yet."""

from dataclasses import dataclass
from typing import Any

from tensorglass.backends.interface import Backend
from tensorglass.engine.instance import Instance
from tensorglass.ir.graph import Graph
from tensorglass.ir.types import DType
from tensorglass.options import Options
from tensorglass.program.program import CompiledPrograms
from tensorglass.program.randomness import GENERATOR_STATE
from tensorglass.runtime.native.weights import prepare_weights
from tensorglass.runtime.runner import Runner
from tensorglass.runtime.tensors import NUMPY
from tensorglass.system.pages import Pages
from tensorglass.weights.store import Weights


@dataclass(frozen=True)
class CompiledModel:
    """A model's programs, with a runner for the main one. `graph` is the one at the pipeline's checkpoint."""

    graph: Graph
    programs: CompiledPrograms
    runner: Runner[Any]
    backend: Backend
    options: Options

    def prepare(self, weights: Weights) -> Pages:
        """Fold, merge and pack a model's weights into a new block, which the main program reads."""
        program = self.programs.prepare
        arrays = []
        for buffer in (program.buffers[n] for n in program.inputs):
            weight = weights[buffer.name]
            if buffer.type.dtype.is_half and weight.dtype == DType.F32.numpy:  # It was read back from a quantized copy.
                weight = weight.astype(buffer.type.dtype.numpy)
            NUMPY.validate(weight, buffer.name, buffer.type.dtype, written=False)
            arrays.append(NUMPY.conform(weight, buffer.type.dtype))
        addresses = [NUMPY.address(array) for array in arrays]
        return prepare_weights(self.programs, addresses, self.options.thread_count(), self.options.guard)

    def instantiate(self, weights: Weights) -> Instance:
        """Make an instance with a snapshot of `weights`, which hold the initial state too."""
        instance = self.instance_over(self.prepare(weights))
        for name, array in instance.state.items():
            # A stored generator goes on where it was, unless a seed has just restarted it.
            if name != GENERATOR_STATE or (name in weights and self.options.seed is None):
                array[...] = weights[name]
        return instance

    def instance_over(self, block: Pages) -> Instance:
        """Make an instance that reads a prepared block. Its state is all zeros."""
        graph = self.graph
        state = Pages(self.programs.state_bytes).bytes
        return Instance(lambda: graph, self.runner, self.backend, self.options, block.bytes, state)
