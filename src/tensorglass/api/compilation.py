"""What both ways in share: an imported graph, compiled and loaded."""

from collections.abc import Mapping

from torch import Tensor

from tensorglass.compiler.options import Options
from tensorglass.compiler.pipeline import compile_graph
from tensorglass.compiler.report import Report, fallbacks_of, kernels_of
from tensorglass.frontends.pytorch.importer import Imported
from tensorglass.frontends.pytorch.tensors import TORCH
from tensorglass.program.abi import MAX_THREADS
from tensorglass.runtime.executable import prepare_weights
from tensorglass.runtime.runner import Runner
from tensorglass.system.cores import available_cores
from tensorglass.system.pages import Pages
from tensorglass.targets.cpu.isa import Target


class Compilation:
    def __init__(self, imported: Imported, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.threads = options.threads or min(available_cores(), MAX_THREADS)
        # The graph before the passes is the recipe for every value that fusion never stores.
        self.traced, self.foreign, self._tensors = imported.graph, imported.foreign, imported.tensors
        self.compiled = compile_graph(imported.graph, target, options.strict)
        self.runner = Runner(self.compiled.main, imported.signature, imported.host)

    def take_tensors(self) -> dict[str, Tensor]:
        """The traced weights, which this object then forgets, so that it never keeps a model alive."""
        tensors = dict(self._tensors)
        self._tensors.clear()
        return tensors

    def prepare(self, tensors: Mapping[str, Tensor]) -> Pages:
        program = self.compiled.prepare
        wanted = [program.buffers[n] for n in program.inputs]
        sources = [TORCH.conform(tensors[b.name].detach(), b.name, b.type.dtype, written=False) for b in wanted]
        return prepare_weights(self.compiled, [source.data_ptr() for source in sources], self.threads)

    def report(self, threads: int) -> Report:
        program = self.compiled.main
        layout = self.runner.executable.layout(self.runner.signature.example_sizes(), threads)
        memory = layout.arena_bytes, layout.lower_bound_bytes, self.compiled.weight_bytes
        return Report(str(self.target), threads, kernels_of(program), fallbacks_of(program), *memory)
