"""Writes an export's constant data into its object file: text, arrays and records that point to each other."""

import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from tensorglass.program.abi import WORD
from tensorglass.system.elf_writer import LinkedSymbol, ObjectWriter

# What holds no address is never written by the loader, and so is shared between processes.
_PLAIN = ".rodata"
_RELOCATED = ".data.rel.ro"

FieldName = TypeVar("FieldName", bound=int)


class DataAddress(NamedTuple):
    """An address that is known once the program is loaded: `offset` bytes past a symbol."""

    symbol: LinkedSymbol
    offset: int = 0


DataWord = int | DataAddress


class DataWriter:
    """Adds constants to an object file, and gives their addresses. Equal ones are stored once."""

    def __init__(self, writer: ObjectWriter) -> None:
        self._writer = writer
        self._starts = {name: writer.define(LinkedSymbol("tensorglass_data", name)) for name in (_PLAIN, _RELOCATED)}
        self._stored: dict[bytes | tuple[DataWord, ...], DataAddress] = {}

    def raw(self, contents: bytes) -> DataAddress:
        if contents not in self._stored:
            self._stored[contents] = DataAddress(self._starts[_PLAIN], self._writer.append(_PLAIN, contents, WORD))
        return self._stored[contents]

    def text(self, text: str) -> DataAddress:
        return self.raw(text.encode(errors="backslashreplace") + b"\0")

    def array(self, items: Iterable[DataWord]) -> DataAddress:
        """Store the number of `items`, and then them."""
        words = list(items)
        return self._words((len(words), *words))

    def record(self, fields: Mapping[FieldName, DataWord], words: int = 0) -> DataAddress:
        """Store words by their positions, in a record of at least `words`. Those that are not given are zero."""
        record: list[DataWord] = [0] * max(words, max(fields) + 1)
        for position, word in fields.items():
            record[position] = word
        return self._words(tuple(record))

    def _words(self, words: tuple[DataWord, ...]) -> DataAddress:
        numbers = [word % 2**64 if isinstance(word, int) else 0 for word in words]
        contents = struct.pack(f"<{len(words)}Q", *numbers)
        addresses = {position: word for position, word in enumerate(words) if isinstance(word, DataAddress)}
        if not addresses:
            return self.raw(contents)
        if words not in self._stored:
            start = self._writer.append(_RELOCATED, contents, WORD)
            for position, address in addresses.items():
                self._writer.store_address(_RELOCATED, start + position * WORD, *address)
            self._stored[words] = DataAddress(self._starts[_RELOCATED], start)
        return self._stored[words]
