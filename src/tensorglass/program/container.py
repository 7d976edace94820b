"""The engine file's outer layer: a header, and sections with checksums. docs/deployment.md gives the format."""

import errno
import functools
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from tensorglass.errors import FileError, OutOfMemory
from tensorglass.system.files import FileKind, Path, atomic_write, recognise

MAGIC = b"\x89TGLASS\n"
FORMAT_VERSION = 1
# The magic, the version, the header's length and its checksum. No later format may move these.
_PREAMBLE = struct.Struct("<8sIII")
MAX_HEADER_BYTES = 1 << 20
# The file is mapped from its start, so this aligns each section in memory for any vector.
SECTION_ALIGNMENT = 64

# A section's contents, as the pieces in which they are to be written.
Section = Sequence[bytes | memoryview]


def write_container(path: Path, fields: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
    """Write a header and its sections."""
    table = {}
    end = 0
    for name, pieces in sections.items():
        end += -end % SECTION_ALIGNMENT
        checksum = functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0)
        size = sum(map(len, pieces))
        table[name] = {"offset": end, "bytes": size, "crc32": checksum}
        end += size
    header = json.dumps({**fields, "sections": table}).encode()
    header += b" " * (-(_PREAMBLE.size + len(header)) % SECTION_ALIGNMENT)
    try:
        with atomic_write(path) as file:
            file.write(_PREAMBLE.pack(MAGIC, FORMAT_VERSION, len(header), zlib.crc32(header)) + header)
            for pieces in sections.values():
                file.write(bytes(-file.tell() % SECTION_ALIGNMENT))
                for piece in pieces:
                    file.write(piece)
    except OSError as error:
        raise FileError(f"Can't write '{os.fspath(path)}': {error.strerror}.") from None


class Container:
    """An engine file, mapped into memory, with its header checked. Nothing is read from a section unasked."""

    def __init__(self, path: Path) -> None:
        self.name = os.fspath(path)
        self._memory = self._map()
        self.size = len(self._memory)
        if self.size < _PREAMBLE.size:
            raise self._truncated(_PREAMBLE.size)
        _, self.version, length, checksum = _PREAMBLE.unpack_from(self._memory)
        if self.version > FORMAT_VERSION:
            raise FileError(
                f"'{self.name}' has format version {self.version}, which is newer than this release's "
                f"{FORMAT_VERSION}, unless its header is damaged. Upgrade Tensorglass."
            )
        if self.version < 1 or length > MAX_HEADER_BYTES:
            raise self.damaged("header", "its version or its length is impossible")
        start = _PREAMBLE.size + length
        if self.size < start:
            raise self._truncated(start)
        header = self._memory[_PREAMBLE.size : start]
        if zlib.crc32(header) != checksum:
            raise self.damaged("header", "the checksum differs")
        try:
            self.facts: dict[str, Any] = json.loads(bytes(header))
            self.sections = {
                name: (start + _whole(x["offset"]), _whole(x["bytes"]), x["crc32"])
                for name, x in self.facts.pop("sections").items()
            }
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise self.damaged("header", repr(error)) from None
        end = max((offset + size for offset, size, _ in self.sections.values()), default=0)
        if self.size < end:
            raise self._truncated(end)
        if self.size > end:
            # Inserted bytes would shift the weights, whose checksum a load does not usually read.
            for name in self.sections:
                self.section(name)

    def _map(self) -> memoryview:
        """Map the file, if it starts as an engine file does."""
        try:
            if not stat.S_ISREG(os.stat(self.name).st_mode):
                raise FileError(f"'{self.name}' should be an engine file, but is not a regular file.")
            with open(self.name, "rb") as file:
                start = file.read(32)
                if not start or not MAGIC.startswith(start[: len(MAGIC)]):
                    kind = recognise(start) or "of another kind, or its first bytes are damaged"
                    advice = " Compile it first." if kind is FileKind.ONNX else ""
                    raise FileError(f"'{self.name}' is not a Tensorglass engine: it is {kind}.{advice}")
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError) as error:
            if isinstance(error, FileError):
                raise
            if isinstance(error, OSError) and error.errno == errno.ENOMEM:
                raise OutOfMemory(f"There is not enough address space to map '{self.name}'.") from None
            raise FileError(f"Can't read '{self.name}': {getattr(error, 'strerror', error)}.") from None

    def section(self, name: str, verify: bool = True) -> memoryview:
        """Give a section's bytes, uncopied. With `verify`, its checksum is tested, which reads it all."""
        if name not in self.sections or self.sections[name][0] % SECTION_ALIGNMENT:
            raise self.damaged("header", f"it gives no place for the {name}")
        offset, size, checksum = self.sections[name]
        data = self._memory[offset : offset + size]
        if verify and zlib.crc32(data) != checksum:
            raise self.damaged(name, "the checksum differs")
        return data

    def damaged(self, part: str, detail: object) -> FileError:
        """Make the error for a part of the file that is damaged."""
        advice = "Copy or save it again"
        if part == "code":
            advice += ", or load it with trust_code=False"
        return FileError(f"'{self.name}' is damaged in its {part}: {str(detail).rstrip('.')[:300]}. {advice}.")

    def _truncated(self, needed: int) -> FileError:
        return FileError(f"'{self.name}' is truncated: it has {self.size:,} bytes, and needs at least {needed:,}.")


def _whole(number: Any) -> int:
    """Check that a number from the header can be a size or an offset."""
    if type(number) is not int or number < 0:
        raise ValueError(f"{number!r} is no size")
    return number
