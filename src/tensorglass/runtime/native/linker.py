"""Links object files into this process."""

import functools
import itertools
import os
from collections.abc import Collection, Sequence
from typing import Any

from tensorglass.program.program import Code
from tensorglass.system.elf import LinkedObjects
from tensorglass.system.platform import architecture

_numbers = itertools.count()


class Library:
    """Object files that are linked and mapped for as long as this object lives. Indexing gives a symbol's address.

    On x86-64 our own linker does it, since importing LLVM takes longer and more memory than all the rest of a load.
    """

    def __init__(self, code: Sequence[Code], symbols: Collection[str]) -> None:
        self._addresses: dict[str, int] = {}
        self._linked: Any = None
        if code and architecture() == "x86_64":
            self._linked = LinkedObjects([part.image for part in code])
            self._addresses = {symbol: self._linked.symbols[symbol][0] for symbol in symbols}
        elif code:
            self._linked = _link_with_llvm(code, symbols)
            self._addresses = {symbol: int(self._linked[symbol]) for symbol in symbols}
        if code and os.environ.get("TENSORGLASS_PERF_MAP", "0") not in ("", "0"):
            from tensorglass.system.perf import add_to_perf_map

            # LLVM's linker tells no sizes, and no function is larger than its object file.
            bounds = {
                part.symbol: (self._addresses[part.symbol], len(part.image)) for part in code if part.symbol in symbols
            }
            add_to_perf_map((name, *span) for name, span in getattr(self._linked, "symbols", bounds).items())

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]


@functools.cache
def _llvm() -> tuple[Any, Any]:
    """Import LLVM's bindings, and make the process's one JIT linker."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm, llvm.create_lljit_compiler()


def _link_with_llvm(code: Sequence[Code], symbols: Collection[str]) -> Any:
    """Link with LLVM's ORC. The result keeps the code mapped, and gives the address of each of `symbols`."""
    llvm, linker = _llvm()
    builder = llvm.JITLibraryBuilder().add_current_process()
    for part in code:
        builder.add_object_img(part.image)
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(linker, f"tensorglass{next(_numbers)}")
