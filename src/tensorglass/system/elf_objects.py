"""Reads 64-bit, little-endian, relocatable ELF object files."""

import struct
from collections.abc import Iterator
from enum import IntEnum, IntFlag
from typing import NamedTuple

SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")


class SectionKind(IntEnum):
    """The types of section that we use (SHT_*)."""

    PROGBITS = 1
    SYMTAB = 2
    STRTAB = 3
    RELA = 4
    NOBITS = 8


class SectionFlag(IntFlag):
    """A section's flags (SHF_*)."""

    WRITE = 1
    ALLOC = 2
    EXECUTE = 4
    INFO_LINK = 0x40
    TLS = 0x400


class ElfSection(NamedTuple):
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

    @property
    def is_loaded(self) -> bool:
        return self.kind in (SectionKind.PROGBITS, SectionKind.NOBITS) and bool(self.flags & SectionFlag.ALLOC.value)


class ElfSymbol(NamedTuple):
    """An entry of an ELF symbol table. `value` is its offset in section number `section`, which is 0 if undefined."""

    name: str
    is_global: bool
    kind: int  # STT_*
    section: int
    value: int
    size: int


class ElfRelocation(NamedTuple):
    """A place in section number `section` that depends on the address of symbol number `symbol`."""

    section: int
    offset: int
    kind: int
    symbol: int
    addend: int


class ElfObject:
    """The sections and symbols of one relocatable ELF object file."""

    def __init__(self, image: bytes) -> None:
        self.image = image
        (headers_offset,) = struct.unpack_from("<Q", image, 0x28)  # e_shoff
        (section_count,) = struct.unpack_from("<H", image, 0x3C)  # e_shnum
        headers = image[headers_offset : headers_offset + SECTION_HEADER.size * section_count]
        self.sections = [ElfSection(*fields) for fields in SECTION_HEADER.iter_unpack(headers)]
        symbol_table = next(section for section in self.sections if section.kind == SectionKind.SYMTAB)
        strings = self.contents(self.sections[symbol_table.link])
        self.symbols: list[ElfSymbol] = []
        for name_offset, info, _, section, value, size in SYMBOL.iter_unpack(self.contents(symbol_table)):
            name = strings[name_offset : strings.index(0, name_offset)].decode()
            binding, kind = divmod(info, 16)
            self.symbols.append(ElfSymbol(name, binding > 0, kind, section, value, size))

    def contents(self, section: ElfSection) -> bytes:
        if section.kind == SectionKind.NOBITS:
            return bytes(section.size)
        return self.image[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[ElfRelocation]:
        """Yield the relocations of the sections that are loaded."""
        for section in self.sections:
            if section.kind == SectionKind.RELA and self.sections[section.info].is_loaded:
                for fields in RELOCATION.iter_unpack(self.contents(section)):
                    yield ElfRelocation(section.info, *fields)
