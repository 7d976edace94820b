"""Picks the backend for a target's name. This is the only module that knows them all."""

from tensorglass.backends.cpu.backend import CpuBackend
from tensorglass.backends.cuda.backend import CudaBackend
from tensorglass.backends.interface import Backend
from tensorglass.errors import OptionError
from tensorglass.options import Options
from tensorglass.program.engine_file import Header

FAMILIES: dict[str, type[Backend]] = {backend.family: backend for backend in (CpuBackend, CudaBackend)}


def family_of(target: str) -> type[Backend]:
    """Find the backend's class for a name such as "cuda:sm_90". The CPU's refuses a name that none of them knows."""
    return FAMILIES.get(target.partition(":")[0], CpuBackend)


def select_backend(options: Options, gpu: int | None = None, is_language_model: bool = False) -> Backend:
    """Make the backend for `options.target`, or else for where the model's tensors are: on `gpu`, or on the CPU."""
    default = CpuBackend.family if gpu is None else CudaBackend.family
    family = family_of(default if options.target is None else options.target)
    if gpu is not None and family is not CudaBackend:
        raise OptionError(f"target is {options.target!r}, but the model's tensors are on a GPU. Move them with .cpu().")
    return family.select(options, gpu, is_language_model)


def why_code_cannot_run(header: Header, requested: str | None = None) -> str | None:
    """Say why an engine file has to be compiled again for the target `requested`. None if its code can run as it is."""
    family = family_of(header.target)
    if requested is not None and family_of(requested) is not family:
        return f"its code is for {header.target}, and {requested} was asked for"
    return family.why_stored_code_cannot_run(header, requested)
