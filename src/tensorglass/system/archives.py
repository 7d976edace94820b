"""Writes a static library, in the format of GNU's `ar`."""

import struct
from collections.abc import Sequence

_MAGIC = b"!<arch>\n"


def static_library(image: bytes, symbols: Sequence[str]) -> bytes:
    """Make an archive of one object file, with the index of the `symbols` that it defines, which linkers need."""
    names = b"".join(symbol.encode() + b"\0" for symbol in symbols)

    def index(object_offset: int) -> bytes:
        offsets = struct.pack(f">{1 + len(symbols)}I", len(symbols), *[object_offset] * len(symbols))
        return _member("/", offsets + names)

    return _MAGIC + index(len(_MAGIC) + len(index(0))) + _member("tensorglass.o/", image)


def _member(name: str, contents: bytes) -> bytes:
    """Put a header before a member's contents. It has no time or owner, so that equal inputs give equal archives."""
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(contents):<10}`\n"
    return header.encode() + contents + b"\n" * (len(contents) % 2)
