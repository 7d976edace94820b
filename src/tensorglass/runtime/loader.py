"""Links object files into this process."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import binding as llvm

from tensorglass.program.program import Code

_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


class Library:
    """Code that stays mapped for as long as this object lives."""

    def __init__(self, code: Sequence[Code], symbols: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for part in code:
            builder.add_object_img(part.image)
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_linker(), f"tensorglass{next(_numbers)}") if code else None

    def __getitem__(self, symbol: str) -> int:
        assert self._tracker is not None
        return int(self._tracker[symbol])
