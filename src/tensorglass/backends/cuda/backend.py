"""The CUDA backend: Triton kernels, cuBLAS and cuDNN, replayed as CUDA graphs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from tensorglass.backends.cpu.backend import CpuBackend
from tensorglass.backends.cpu.isa import select_target
from tensorglass.backends.interface import Backend, CompiledKernel, GraphPass, HelperCache, Listing, Reference
from tensorglass.errors import OptionError, UnsupportedSystem
from tensorglass.ir.types import DType
from tensorglass.options import Options
from tensorglass.program.engine_file import Header
from tensorglass.program.program import Code, Program
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.runner import Runner

if TYPE_CHECKING:
    from tensorglass.schedule.kernels import Kernel

# Triton's matrix instructions for bfloat16 start here.
MIN_CAPABILITY = 80


@dataclass(frozen=True)
class CudaBackend(Backend):
    """Compiles for an NVIDIA GPU. Its methods import PyTorch and Triton as they need them."""

    cpu: CpuBackend
    capability: int | None  # If it is None, Triton compiles for the GPU that it finds.
    gpu: int | None  # The one that the model's tensors are on, or None if they are on the CPU.
    deterministic: bool

    family = "cuda"
    uses_thread_pool = False
    emits_object_files = False
    reads_weights_in_place = True
    has_control = False

    @classmethod
    def select(cls, options: Options, gpu: int | None, is_language_model: bool) -> Self:
        """Make the backend for `options`, and refuse those that work only on the CPU."""
        if is_language_model:
            raise OptionError(
                f"target is {options.target!r}, but a LanguageModel or a Transcriber runs only on the CPU."
            )
        if options.guard:
            raise OptionError(f"guard={options.guard!r} is only for the CPU.")
        if options.tune:
            raise OptionError("tune=True is only for the CPU.")
        if options.precision != "float32":
            raise OptionError(
                f"precision={options.precision!r} is only for the CPU. For 16-bit floats, convert the model."
            )
        capability = _capability_in(options.target or cls.family)
        return cls(CpuBackend(select_target(None)), capability, gpu, options.deterministic)

    @classmethod
    def why_stored_code_cannot_run(cls, header: Header, requested: str | None) -> str:
        return "code for a GPU is kept in Triton's cache, and not in the file"

    @property
    def name(self) -> str:
        return f"cuda:sm_{self.capability}" if self.capability else "cuda"

    @property
    def architecture(self) -> str:
        return self.cpu.architecture

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.cpu.features, "deterministic") if self.deterministic else self.cpu.features

    @property
    def host(self) -> CpuBackend:
        return self.cpu

    def passes(self) -> Sequence[GraphPass]:
        from tensorglass.backends.cuda.library_pass import use_libraries
        from tensorglass.backends.cuda.sorting_pass import merge_long_rows
        from tensorglass.passes.integer_convolutions import multiply_integers_as_floats

        return multiply_integers_as_floats, use_libraries, merge_long_rows

    def generate_kernel(self, kernel: Kernel, dtypes: tuple[DType, ...], helpers: HelperCache) -> CompiledKernel:
        from tensorglass.backends.cuda import codegen

        return codegen.generate_kernel(kernel, dtypes, self.deterministic)

    def generate_launcher(self, helpers: HelperCache) -> Code:
        return Code("", b"")

    def listings(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> list[Listing]:
        from tensorglass.backends.cuda import codegen

        code = codegen.generate_kernel(kernel, dtypes, self.deterministic).code
        return [Listing(code.symbol, {"source": code.image.decode}, for_page=code.image.decode)]

    def make_runner(
        self, model: str, program: Program, signature: Signature, host: Host | None, options: Options
    ) -> Runner[Any]:
        """Make the runner that calls `program` on the GPU. The driver is not started until the first call."""
        try:
            from tensorglass.backends.cuda.runtime import startup
            from tensorglass.backends.cuda.runtime.runner import DeviceRunner
        except ModuleNotFoundError:
            raise UnsupportedSystem("CUDA needs PyTorch. An engine file runs without it, with target='cpu'.") from None

        startup.check_compiles(program, self.capability)
        driver = startup.deferred_driver(self.gpu or 0, self.deterministic)
        return DeviceRunner(model, program, signature, host, options, driver)

    def check_first_result(self, runner: Runner[Any], reference: Reference) -> None:
        from tensorglass.backends.cuda.runtime.first_result import check_first_result

        check_first_result(runner, reference, self.gpu)


def _capability_in(name: str) -> int | None:
    """Parse the compute capability in a target such as 'cuda:sm_90'. Plain 'cuda' gives None."""
    found = re.fullmatch(r"cuda(?::sm_(\d{2,3}))?", name)
    if not found or int(found[1] or MIN_CAPABILITY) < MIN_CAPABILITY:
        raise OptionError(f"There is no target {name!r}. A GPU is 'cuda', or 'cuda:sm_{MIN_CAPABILITY}' or later.")
    return int(found[1]) if found[1] else None
