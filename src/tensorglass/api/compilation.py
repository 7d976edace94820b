"""What both ways in share: an imported graph, compiled and loaded."""

from collections.abc import Mapping

from torch import Tensor

from tensorglass.compiler.options import Options
from tensorglass.compiler.pipeline import compile_graph
from tensorglass.compiler.report import Report, fallbacks_of, kernels_of
from tensorglass.errors import OptionError
from tensorglass.frontends.pytorch.importer import Imported
from tensorglass.frontends.pytorch.tensors import TORCH
from tensorglass.program.abi import MAX_THREADS
from tensorglass.runtime.runner import Runner
from tensorglass.runtime.weights import prepare_weights
from tensorglass.system.cores import available_cores
from tensorglass.system.pages import Pages
from tensorglass.targets.cpu.isa import Target


class Compilation:
    def __init__(self, imported: Imported, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.threads = options.threads or min(available_cores(), MAX_THREADS)
        # The graph before the passes is the recipe for every value that fusion never stores.
        self.traced, self.foreign, self._tensors = imported.graph, imported.foreign, imported.tensors
        self.compiled = compile_graph(imported.graph, target, options.strict, self.threads)
        self.runner = Runner(self.compiled.main, imported.signature, imported.host, options.guard, options.memory_limit)
        if options.memory_limit is not None:
            self._check_limit_can_hold()

    def _check_limit_can_hold(self) -> None:
        if fallbacks := fallbacks_of(self.compiled.main):
            listed = "".join(f"\n  {fallback}" for fallback in fallbacks[:5])
            raise OptionError(f"memory_limit can't be kept, since PyTorch allocates as it likes for fallbacks:{listed}")
        signature = self.runner.signature
        if not signature.example_sizes():  # There is only one shape, so this need not wait for a call.
            shapes = [argument.shape or () for argument in signature.arguments]
            self.runner.check_limit(self.runner.executable.layout({}, self.threads), shapes)

    def take_tensors(self) -> dict[str, Tensor]:
        """The traced weights, which this object then forgets, so that it never keeps a model alive."""
        tensors = dict(self._tensors)
        self._tensors.clear()
        return tensors

    def prepare(self, tensors: Mapping[str, Tensor]) -> Pages:
        program = self.compiled.prepare
        wanted = [program.buffers[n] for n in program.inputs]
        for buffer in wanted:
            TORCH.validate(tensors[buffer.name].detach(), buffer.name, buffer.type.dtype, written=False)
        sources = [TORCH.conform(tensors[buffer.name].detach(), buffer.type.dtype) for buffer in wanted]
        return prepare_weights(
            self.compiled, [source.data_ptr() for source in sources], self.threads, self.options.guard
        )

    def report(self, threads: int) -> Report:
        program = self.compiled.main
        layout = self.runner.executable.layout(self.runner.signature.example_sizes(), threads)
        memory = layout.arena_bytes, layout.memory_map().lower_bound, self.compiled.weight_bytes
        return Report(str(self.target), threads, kernels_of(program), fallbacks_of(program), *memory)
