"""What a target makes of a kernel."""

from dataclasses import dataclass

from tensorglass.ir.sizes import Size, Symbol
from tensorglass.program.program import Code
from tensorglass.schedule.kernels import Kernel


@dataclass(frozen=True)
class CompiledKernel:
    code: Code
    helpers: tuple[Code, ...]
    tasks: Size
    work: Size
    symbols: tuple[Symbol, ...]
    scratch: dict[tuple[str, ...], Size]  # The bytes for each thread, by key.


def kind_of(kernel: Kernel) -> str:
    return type(kernel).__name__.removesuffix("Kernel").lower()
