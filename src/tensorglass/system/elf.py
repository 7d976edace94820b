"""Links x86-64 ELF objects into this process, so that running stored code needs no LLVM, whose import is slow."""

import ctypes
import mmap
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorglass.errors import UnsupportedSystem
from tensorglass.system.pages import PAGE, Pages
from tensorglass.system.platform import libc

_PROGBITS, _SYMTAB, _RELA, _NOBITS = 1, 2, 4, 8
_WRITE, _ALLOC = 1, 2
_ABSOLUTE, _RELATIVE, _THROUGH_TABLE = (1,), (2, 4), (9, 41, 42)
# The C library lies too far away for a 32-bit offset, so each symbol gets `jmp [rip + 2]`, padding, and its address.
_STUB, _STUB_BYTES = bytes.fromhex("ff2502000000cccc"), 16


class _Section(NamedTuple):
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
    name: str
    is_global: bool
    section: int
    value: int
    size: int


class _Object:
    def __init__(self, image: bytes) -> None:
        (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
        self.image = image
        self.sections = [_Section(*x) for x in struct.iter_unpack("<IIQQQQIIQQ", image[start : start + 64 * count])]
        table = next(section for section in self.sections if section.kind == _SYMTAB)
        names = self.contents(self.sections[table.link])
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), info >> 4 > 0, section, value, size)
            for name, info, _, section, value, size in struct.iter_unpack("<IBBHQQ", self.contents(table))
        ]
        self.places: dict[int, int] = {}  # Where each loaded section lies in the block.

    def contents(self, section: _Section) -> bytes:
        return bytes(section.size) if section.kind == _NOBITS else self.image[section.offset :][: section.size]

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        for section in self.sections:
            if section.kind == _RELA and section.info in self.places:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self.contents(section)):
                    yield self.places[section.info] + offset, kind, self.symbols[symbol], addend


class LinkedObjects:
    """`symbols` gives each global symbol's address and size. The code stays mapped while this object lives."""

    def __init__(self, images: Sequence[bytes]) -> None:
        objects = [_Object(image) for image in images]
        names = dict.fromkeys(s.name for x in objects for s in x.symbols if s.is_global)
        stubs = {name: n * _STUB_BYTES for n, name in enumerate(names)}
        block = bytearray((_STUB + bytes(8)) * len(stubs))
        _place(objects, block, _ALLOC)
        block += bytes(-len(block) % PAGE)
        code_bytes = len(block)
        _place(objects, block, _ALLOC | _WRITE)

        self._pages = Pages(len(block), may_be_huge=False)
        base = self._pages.address
        self.symbols = {
            s.name: (base + x.places[s.section] + s.value, s.size)
            for x in objects
            for s in x.symbols
            if s.is_global and s.section
        }
        addresses = {name: self.symbols[name][0] if name in self.symbols else _imported(name) for name in stubs}
        for name, stub in stubs.items():
            struct.pack_into("<Q", block, stub + len(_STUB), addresses[name])
        for x in objects:
            for at, kind, symbol, addend in x.relocations():
                target = addresses[symbol.name] if symbol.is_global else base + x.places[symbol.section] + symbol.value
                if kind in _ABSOLUTE:
                    struct.pack_into("<Q", block, at, target + addend)
                    continue
                if kind in _THROUGH_TABLE:
                    target = base + stubs[symbol.name] + len(_STUB)
                elif kind not in _RELATIVE:
                    raise UnsupportedSystem(f"The code has an ELF relocation of type {kind}, which can't be linked.")
                elif symbol.is_global and symbol.name not in self.symbols:
                    target = base + stubs[symbol.name]
                struct.pack_into("<i", block, at, target + addend - base - at)
        self._pages.bytes.data[:] = block
        if libc().mprotect(ctypes.c_void_p(base), ctypes.c_size_t(code_bytes), mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedSystem("The system does not let this process run generated code.")


def _place(objects: Sequence[_Object], block: bytearray, flags: int) -> None:
    for x in objects:
        for number, section in enumerate(x.sections):
            if section.kind in (_PROGBITS, _NOBITS) and section.flags & (_ALLOC | _WRITE) == flags:
                block += bytes(-len(block) % max(section.alignment, 1))
                x.places[number] = len(block)
                block += x.contents(section)


def _imported(name: str) -> int:
    function = getattr(libc(), name, None) or getattr(ctypes.CDLL("libm.so.6"), name, None)
    if function is None:
        raise UnsupportedSystem(f"The code calls '{name}', which this system's C library lacks.")
    return ctypes.cast(function, ctypes.c_void_p).value or 0
