"""Links x86-64 ELF objects into this process, so that running stored code needs no LLVM, whose import is slow."""

import ctypes
import mmap
import struct
from collections.abc import Sequence

from tensorglass.errors import UnsupportedSystem
from tensorglass.system.elf_objects import ElfObject, ElfSymbol, SectionFlag
from tensorglass.system.pages import PAGE, Pages
from tensorglass.system.platform import libc

# Relocation types (R_X86_64_*).
_ABSOLUTE = (1,)  # 64
_PC_RELATIVE = (2, 4)  # PC32, PLT32
_GOT_RELATIVE = (9, 41, 42)  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX
# The C library lies too far away for a 32-bit offset, so each symbol gets `jmp [rip + 2]`, padding, and its address.
# This stub is both the symbol's PLT entry and its GOT entry.
_STUB_CODE = bytes.fromhex("ff2502000000cccc")
_STUB_BYTES = 16


class _LoadedObject(ElfObject):
    """An object file, and where each of its loaded sections lies in the linked block."""

    def __init__(self, image: bytes) -> None:
        super().__init__(image)
        self.section_offsets: dict[int, int] = {}

    def offset_of(self, symbol: ElfSymbol) -> int:
        """Return the offset in the linked block of a symbol that this object defines."""
        return self.section_offsets[symbol.section] + symbol.value


class LinkedObjects:
    """ELF object files that are linked with each other and with the C library, and loaded as executable memory.

    `symbols` gives the address and size of each global symbol that they define. The code stays mapped while this
    object lives.
    """

    def __init__(self, images: Sequence[bytes]) -> None:
        objects = [_LoadedObject(image) for image in images]
        global_symbols = [(x, symbol) for x in objects for symbol in x.symbols if symbol.is_global]
        names = dict.fromkeys(symbol.name for _, symbol in global_symbols)
        stubs = {name: n * _STUB_BYTES for n, name in enumerate(names)}
        # The block holds the stubs, the read-only sections, and then the writable sections on pages of their own.
        block = bytearray((_STUB_CODE + bytes(8)) * len(stubs))
        _append_sections(objects, block, writable=False)
        block += bytes(-len(block) % PAGE)
        code_bytes = len(block)
        _append_sections(objects, block, writable=True)

        self._pages = Pages(len(block), may_be_huge=False)
        base = self._pages.address
        self.symbols = {
            symbol.name: (base + x.offset_of(symbol), symbol.size) for x, symbol in global_symbols if symbol.section
        }
        self._relocate(objects, block, stubs)
        self._pages.bytes.data[:] = block
        if libc().mprotect(ctypes.c_void_p(base), ctypes.c_size_t(code_bytes), mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedSystem("The system does not let this process run generated code.")

    def _relocate(self, objects: Sequence[_LoadedObject], block: bytearray, stubs: dict[str, int]) -> None:
        """Write each global symbol's address into its stub in `block`, and apply the objects' relocations."""
        base = self._pages.address
        addresses = {name: self.symbols[name][0] if name in self.symbols else _libc_address(name) for name in stubs}
        for name, stub in stubs.items():
            struct.pack_into("<Q", block, stub + len(_STUB_CODE), addresses[name])
        for x in objects:
            for section, offset_in_section, kind, number, addend in x.relocations():
                offset = x.section_offsets[section] + offset_in_section
                symbol = x.symbols[number]
                target = addresses[symbol.name] if symbol.is_global else base + x.offset_of(symbol)
                if kind in _ABSOLUTE:
                    struct.pack_into("<Q", block, offset, target + addend)
                    continue
                if kind in _GOT_RELATIVE:
                    target = base + stubs[symbol.name] + len(_STUB_CODE)
                elif kind not in _PC_RELATIVE:
                    raise UnsupportedSystem(f"The code has an ELF relocation of type {kind}, which can't be linked.")
                elif symbol.is_global and symbol.name not in self.symbols:
                    target = base + stubs[symbol.name]
                struct.pack_into("<i", block, offset, target + addend - base - offset)


def _append_sections(objects: Sequence[_LoadedObject], block: bytearray, writable: bool) -> None:
    """Append to `block` each loaded section that is `writable`, or each that is not, and record its offset."""
    for x in objects:
        for number, section in enumerate(x.sections):
            if section.is_loaded and bool(section.flags & SectionFlag.WRITE.value) == writable:
                block += bytes(-len(block) % max(section.alignment, 1))
                x.section_offsets[number] = len(block)
                block += x.contents(section)


def _libc_address(name: str) -> int:
    """Look up a function's address in the C library, or else in the math library."""
    function = getattr(libc(), name, None) or getattr(ctypes.CDLL("libm.so.6"), name, None)
    if function is None:
        raise UnsupportedSystem(f"The code calls '{name}', which this system's C library lacks.")
    return ctypes.cast(function, ctypes.c_void_p).value or 0
