"""What the driver makes of a model: programs that are loaded, and have no weights yet."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.backends.interface import Backend
from tensorglass.engine.instance import Instance
from tensorglass.ir.graph import Graph
from tensorglass.options import Options
from tensorglass.program.program import CompiledPrograms
from tensorglass.program.randomness import GENERATOR_STATE
from tensorglass.runtime.native.weights import AfterSteps, Allocator, OnProgress, prepare_weights
from tensorglass.runtime.runner import Runner
from tensorglass.runtime.tensors import NUMPY
from tensorglass.system.pages import Pages
from tensorglass.weights.sources import Weights, read_part

# By name, since NumPy knows bfloat16 only after an import that most models never need.
_CONVERTED = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class CompiledModel:
    """A model's programs, with a runner for the main one. `graph` is the one at the pipeline's checkpoint."""

    graph: Graph
    programs: CompiledPrograms
    runner: Runner[Any]
    backend: Backend
    options: Options

    def prepare(
        self,
        weights: Weights,
        on_progress: OnProgress | None = None,
        after_steps: AfterSteps | None = None,
        allocate: Allocator = Pages,
    ) -> Pages:
        """Fold, merge and pack a model's weights into a new block, which the main program reads."""
        programs = self.programs

        def read(position: int) -> NDArray[Any]:
            name, box = programs.parts[position]
            dtype = programs.prepare.buffers[programs.prepare.inputs[position]].type.dtype
            weight = read_part(weights, name, box)
            # A pass may have narrowed the weight, and its source may hold it in fewer bits, or dequantize it.
            if weight.dtype != dtype.numpy and dtype.label in _CONVERTED and weight.dtype.name in _CONVERTED:
                weight = weight.astype(dtype.numpy, copy=False)
            NUMPY.validate(weight, name, dtype, written=False)
            # Kernels need no alignment, and a mapped checkpoint's tensors often have none.
            return np.require(weight, dtype.numpy, ["C", "E"])

        return prepare_weights(
            programs, read, self.options.thread_count(), self.options.guard, on_progress, after_steps, allocate
        )

    def instantiate(
        self, weights: Weights, on_progress: OnProgress | None = None, allocate: Allocator = Pages
    ) -> Instance:
        """Make an instance with a snapshot of `weights`, which hold the initial state too."""
        instance = self.instance_over(self.prepare(weights, on_progress, allocate=allocate))
        for name, array in instance.state.items():
            # A stored generator goes on where it was, unless a seed has just restarted it.
            if name != GENERATOR_STATE or (name in weights and self.options.seed is None):
                array[...] = read_part(weights, name, ())
        return instance

    def instance_over(self, block: Pages) -> Instance:
        """Make an instance that reads a prepared block. Its state is all zeros."""
        graph = self.graph
        state = Pages(self.programs.state_bytes).bytes
        return Instance(lambda: graph, self.runner, self.backend, self.options, block.bytes, state)
