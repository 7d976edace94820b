"""What a target makes of a kernel."""

from dataclasses import dataclass

from tensorglass.ir.sizes import Size, Symbol
from tensorglass.program.program import Code


@dataclass(frozen=True)
class CompiledKernel:
    code: Code
    helpers: tuple[Code, ...]
    tasks: Size
    work: Size
    symbols: tuple[Symbol, ...]
    scratch: dict[tuple[str, ...], Size]  # The bytes for each thread, by key.
