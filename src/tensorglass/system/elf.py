"""Links x86-64 ELF objects into this process, so that running stored code needs no LLVM, whose import is slow."""

import ctypes
import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorglass.errors import UnsupportedSystem
from tensorglass.system.pages import PAGE, Pages
from tensorglass.system.platform import libc

# Section types (SHT_*) and flags (SHF_*).
_PROGBITS = 1
_SYMTAB = 2
_RELA = 4
_NOBITS = 8
_WRITE = 1
_ALLOC = 2
# Relocation types (R_X86_64_*).
_ABSOLUTE = (1,)  # 64
_PC_RELATIVE = (2, 4)  # PC32, PLT32
_GOT_RELATIVE = (9, 41, 42)  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX
# The C library lies too far away for a 32-bit offset, so each symbol gets `jmp [rip + 2]`, padding, and its address.
# This stub is both the symbol's PLT entry and its GOT entry.
_STUB_CODE = bytes.fromhex("ff2502000000cccc")
_STUB_BYTES = 16


class _Section(NamedTuple):
    """An ELF section header (`Elf64_Shdr`)."""

    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    """An entry of an ELF symbol table. `value` is its offset in section number `section`, which is 0 if undefined."""

    name: str
    is_global: bool
    section: int
    value: int
    size: int


class _Object:
    """The sections and symbols of one relocatable ELF object file."""

    def __init__(self, image: bytes) -> None:
        self.image = image
        (headers_offset,) = struct.unpack_from("<Q", image, 0x28)  # e_shoff
        (section_count,) = struct.unpack_from("<H", image, 0x3C)  # e_shnum
        headers = image[headers_offset : headers_offset + 64 * section_count]
        self.sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", headers)]
        symbol_table = next(section for section in self.sections if section.kind == _SYMTAB)
        strings = self.contents(self.sections[symbol_table.link])
        self.symbols: list[_Symbol] = []
        for name_offset, info, _, section, value, size in struct.iter_unpack("<IBBHQQ", self.contents(symbol_table)):
            name = strings[name_offset : strings.index(0, name_offset)].decode()
            binding = info >> 4
            self.symbols.append(_Symbol(name, is_global=binding > 0, section=section, value=value, size=size))
        self.section_offsets: dict[int, int] = {}  # Where each loaded section lies in the linked block.

    def contents(self, section: _Section) -> bytes:
        return bytes(section.size) if section.kind == _NOBITS else self.image[section.offset :][: section.size]

    def offset_of(self, symbol: _Symbol) -> int:
        """Return the offset in the linked block of a symbol that this object defines."""
        return self.section_offsets[symbol.section] + symbol.value

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """Yield the offset in the linked block, type, symbol and addend of each relocation in a loaded section."""
        for section in self.sections:
            if section.kind == _RELA and section.info in self.section_offsets:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self.contents(section)):
                    yield self.section_offsets[section.info] + offset, kind, self.symbols[symbol], addend


class LinkedObjects:
    """ELF object files that are linked with each other and with the C library, and loaded as executable memory.

    `symbols` gives the address and size of each global symbol that they define. The code stays mapped while this
    object lives.
    """

    def __init__(self, images: Sequence[bytes]) -> None:
        objects = [_Object(image) for image in images]
        global_symbols = [(x, symbol) for x in objects for symbol in x.symbols if symbol.is_global]
        names = dict.fromkeys(symbol.name for _, symbol in global_symbols)
        stubs = {name: n * _STUB_BYTES for n, name in enumerate(names)}
        # The block holds the stubs, the read-only sections, and then the writable sections on pages of their own.
        block = bytearray((_STUB_CODE + bytes(8)) * len(stubs))
        _append_sections(objects, block, _ALLOC)
        block += bytes(-len(block) % PAGE)
        code_bytes = len(block)
        _append_sections(objects, block, _ALLOC | _WRITE)

        self._pages = Pages(len(block), may_be_huge=False)
        base = self._pages.address
        self.symbols = {
            symbol.name: (base + x.offset_of(symbol), symbol.size) for x, symbol in global_symbols if symbol.section
        }
        self._relocate(objects, block, stubs)
        self._pages.bytes.data[:] = block
        if libc().mprotect(ctypes.c_void_p(base), ctypes.c_size_t(code_bytes), mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedSystem("The system does not let this process run generated code.")

    def _relocate(self, objects: Sequence[_Object], block: bytearray, stubs: dict[str, int]) -> None:
        """Write each global symbol's address into its stub in `block`, and apply the objects' relocations."""
        base = self._pages.address
        addresses = {name: self.symbols[name][0] if name in self.symbols else _libc_address(name) for name in stubs}
        for name, stub in stubs.items():
            struct.pack_into("<Q", block, stub + len(_STUB_CODE), addresses[name])
        for x in objects:
            for offset, kind, symbol, addend in x.relocations():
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


def _append_sections(objects: Sequence[_Object], block: bytearray, flags: int) -> None:
    """Append to `block` each section whose ALLOC and WRITE flags equal `flags`, and record its offset."""
    for x in objects:
        for number, section in enumerate(x.sections):
            if section.kind in (_PROGBITS, _NOBITS) and section.flags & (_ALLOC | _WRITE) == flags:
                block += bytes(-len(block) % max(section.alignment, 1))
                x.section_offsets[number] = len(block)
                block += x.contents(section)


def _libc_address(name: str) -> int:
    """Look up a function's address in the C library, or else in the math library."""
    function = getattr(libc(), name, None) or getattr(ctypes.CDLL("libm.so.6"), name, None)
    if function is None:
        raise UnsupportedSystem(f"The code calls '{name}', which this system's C library lacks.")
    return ctypes.cast(function, ctypes.c_void_p).value or 0
