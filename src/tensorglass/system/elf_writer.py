"""Joins ELF objects and data into one relocatable object, as `ld -r` does, but with every definition local.

So two targets' kernels may have one name, and nothing but the chosen symbols can clash with a program's own.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from tensorglass.system.elf_objects import (
    RELOCATION,
    SECTION_HEADER,
    SYMBOL,
    ElfObject,
    ElfSection,
    SectionFlag,
    SectionKind,
)

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
# The magic, then: 64 bits, little-endian, version 1.
_IDENTITY = b"\x7fELF\x02\x01\x01"
_RELOCATABLE = 1
# By architecture: its number (EM_*), and that of the relocation for a 64-bit address.
_MACHINES = {"x86_64": (62, 1), "aarch64": (183, 257)}
_HIDDEN = 2  # STV_HIDDEN

_ALLOC = SectionFlag.ALLOC
# The sections that those of the objects go to, by their kind and their flags.
_SECTIONS = {
    ".text": (SectionKind.PROGBITS, _ALLOC | SectionFlag.EXECUTE),
    ".rodata": (SectionKind.PROGBITS, _ALLOC),
    ".data.rel.ro": (SectionKind.PROGBITS, _ALLOC | SectionFlag.WRITE),
    ".bss": (SectionKind.NOBITS, _ALLOC | SectionFlag.WRITE),
    ".tbss": (SectionKind.NOBITS, _ALLOC | SectionFlag.WRITE | SectionFlag.TLS),
    # Without this empty section, a linker makes the program's stack executable.
    ".note.GNU-stack": (SectionKind.PROGBITS, SectionFlag(0)),
}
_SECTION_NAMES = {(kind.value, flags.value): name for name, (kind, flags) in _SECTIONS.items()}
_DECIDING_FLAGS = (_ALLOC | SectionFlag.EXECUTE | SectionFlag.WRITE | SectionFlag.TLS).value


class SymbolBinding(IntEnum):
    """Who can refer to a symbol (STB_*)."""

    LOCAL = 0
    GLOBAL = 1
    WEAK = 2


class SymbolKind(IntEnum):
    """What a symbol stands for (STT_*)."""

    NOTYPE = 0
    OBJECT = 1
    FUNC = 2
    SECTION = 3


@dataclass(eq=False)
class LinkedSymbol:
    """A symbol of the object that is being written. With no `section`, the program's linker has to find it."""

    name: str
    section: str | None = None
    offset: int = 0
    size: int = 0
    kind: int = SymbolKind.NOTYPE
    binding: SymbolBinding = SymbolBinding.LOCAL


@dataclass
class _JoinedSection:
    """A section of the object that is being written. A relocation is an offset, a type, a symbol and an addend."""

    contents: bytearray = field(default_factory=bytearray)
    alignment: int = 1
    relocations: list[tuple[int, int, LinkedSymbol, int]] = field(default_factory=list)


class ObjectWriter:
    """A relocatable ELF object under construction."""

    def __init__(self, architecture: str) -> None:
        self._machine, self._address_relocation = _MACHINES[architecture]
        self._sections = {name: _JoinedSection() for name in _SECTIONS}
        self._symbols: list[LinkedSymbol] = []
        self._undefined: dict[str, LinkedSymbol] = {}

    def append(self, section: str, contents: bytes, alignment: int) -> int:
        """Add bytes to a section, and give their offset in it."""
        joined = self._sections[section]
        joined.alignment = max(joined.alignment, alignment)
        joined.contents += bytes(-len(joined.contents) % max(alignment, 1))
        offset = len(joined.contents)
        joined.contents += contents
        return offset

    def define(self, symbol: LinkedSymbol) -> LinkedSymbol:
        """Add a symbol to the object's table, and give it back. A weak one is also hidden from other libraries."""
        self._symbols.append(symbol)
        return symbol

    def store_address(self, section: str, offset: int, symbol: LinkedSymbol, addend: int) -> None:
        """Have the loader write the address `symbol + addend` to a word of a section."""
        self._sections[section].relocations.append((offset, self._address_relocation, symbol, addend))

    def add_objects(self, images: Iterable[bytes], known: Mapping[str, LinkedSymbol]) -> dict[str, LinkedSymbol]:
        """Add objects that refer to each other, to `known` symbols and to the C library. Returns their globals."""
        objects = [ElfObject(image) for image in images]
        places = [self._place_sections(x) for x in objects]
        defined = [self._define_symbols(x, at) for x, at in zip(objects, places, strict=True)]
        exported = {
            symbol.name: symbol
            for x, symbols in zip(objects, defined, strict=True)
            for number, symbol in symbols.items()
            if x.symbols[number].is_global
        }
        for x, at, symbols in zip(objects, places, defined, strict=True):
            for relocation in x.relocations():
                name = x.symbols[relocation.symbol].name
                symbol = symbols.get(relocation.symbol) or exported.get(name) or known.get(name) or self._refer_to(name)
                section, start = at[relocation.section]
                moved = (start + relocation.offset, relocation.kind, symbol, relocation.addend)
                self._sections[section].relocations.append(moved)
        return exported

    def _place_sections(self, x: ElfObject) -> dict[int, tuple[str, int]]:
        """Copy an object's sections, and give the section and the offset to which each went, by its number."""
        places = {}
        for number, section in enumerate(x.sections):
            if section.is_loaded:
                name = _SECTION_NAMES[section.kind, section.flags & _DECIDING_FLAGS]
                places[number] = name, self.append(name, x.contents(section), section.alignment)
        return places

    def _define_symbols(self, x: ElfObject, places: Mapping[int, tuple[str, int]]) -> dict[int, LinkedSymbol]:
        """Make a local symbol for each that an object defines, by its number there."""
        symbols = {}
        for number, symbol in enumerate(x.symbols):
            if symbol.section in places:
                section, start = places[symbol.section]
                # The start of the object's section is now just a place within ours.
                kind = SymbolKind.NOTYPE if symbol.kind == SymbolKind.SECTION else symbol.kind
                moved = LinkedSymbol(symbol.name, section, start + symbol.value, symbol.size, kind)
                symbols[number] = self.define(moved)
        return symbols

    def _refer_to(self, name: str) -> LinkedSymbol:
        if name not in self._undefined:
            self._undefined[name] = self.define(LinkedSymbol(name, binding=SymbolBinding.GLOBAL))
        return self._undefined[name]

    def global_names(self) -> list[str]:
        """List the symbols that the object defines for others."""
        return [x.name for x in self._symbols if x.section and x.binding is not SymbolBinding.LOCAL]

    def image(self) -> bytes:
        """Give the finished object file."""
        # ELF wants the local symbols first, after a null one.
        symbols = [LinkedSymbol(""), *sorted(self._symbols, key=lambda x: x.binding is not SymbolBinding.LOCAL)]
        symbol_numbers = {symbol: number for number, symbol in enumerate(symbols)}
        section_numbers = {name: number for number, name in enumerate(self._sections, 1)}
        symbol_table = len(section_numbers) + 1
        string_table = symbol_table + 1

        file = _FileBuilder()
        for name, joined in self._sections.items():
            file.add_section(name, *_SECTIONS[name], joined.contents, joined.alignment)
        relocated = {name: x.relocations for name, x in self._sections.items() if x.relocations}
        for name in (".symtab", ".strtab", *(f".rela{name}" for name in relocated)):
            file.string(name)  # The table of strings is written before these sections are.
        entries = b"".join(_symbol_entry(x, file.string(x.name), section_numbers) for x in symbols)
        local_count = sum(x.binding is SymbolBinding.LOCAL for x in symbols)
        file.add_section(".symtab", SectionKind.SYMTAB, 0, entries, 8, (string_table, local_count, SYMBOL.size))
        file.add_section(".strtab", SectionKind.STRTAB, 0, file.strings, 1)
        for name, relocations in relocated.items():
            entries = b"".join(RELOCATION.pack(at, kind, symbol_numbers[x], add) for at, kind, x, add in relocations)
            links = (symbol_table, section_numbers[name], RELOCATION.size)
            file.add_section(f".rela{name}", SectionKind.RELA, SectionFlag.INFO_LINK, entries, 8, links)
        return file.finish(self._machine, string_table)


def _symbol_entry(symbol: LinkedSymbol, name_offset: int, section_numbers: Mapping[str, int]) -> bytes:
    visibility = _HIDDEN if symbol.binding is SymbolBinding.WEAK else 0
    section = section_numbers[symbol.section] if symbol.section else 0
    return SYMBOL.pack(name_offset, symbol.binding << 4 | symbol.kind, visibility, section, symbol.offset, symbol.size)


class _FileBuilder:
    """Lays out an ELF file: its header, each section's contents, and the sections' headers. One table has all names."""

    def __init__(self) -> None:
        self.strings = bytearray(1)
        self._string_offsets = {"": 0}
        self._image = bytearray(_FILE_HEADER.size)
        self._headers = [ElfSection(*[0] * len(ElfSection._fields))]

    def string(self, text: str) -> int:
        if text not in self._string_offsets:
            self._string_offsets[text] = len(self.strings)
            self.strings += text.encode() + b"\0"
        return self._string_offsets[text]

    def add_section(
        self,
        name: str,
        kind: int,
        flags: int,
        contents: bytes | bytearray,
        alignment: int,
        table: Sequence[int] = (0, 0, 0),
    ) -> None:
        """Add a section. One that is a `table` has a link, an info and the size of an entry."""
        self._image += bytes(-len(self._image) % alignment)
        link, info, entry_size = table
        header = ElfSection(
            name=self.string(name),
            kind=kind,
            flags=flags,
            address=0,
            offset=len(self._image),
            size=len(contents),
            link=link,
            info=info,
            alignment=alignment,
            entry_size=entry_size,
        )
        self._headers.append(header)
        if kind != SectionKind.NOBITS:
            self._image += contents

    def finish(self, machine: int, string_table: int) -> bytes:
        self._image += bytes(-len(self._image) % 8)
        start = (_IDENTITY, _RELOCATABLE, machine, 1)
        no_entry_or_segments = (0, 0)
        sizes = (_FILE_HEADER.size, 0, 0, SECTION_HEADER.size, len(self._headers))
        _FILE_HEADER.pack_into(self._image, 0, *start, *no_entry_or_segments, len(self._image), 0, *sizes, string_table)
        return bytes(self._image) + b"".join(SECTION_HEADER.pack(*header) for header in self._headers)
