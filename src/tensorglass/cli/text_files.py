"""Reads a user's text file: whole, or a text at a time from its lines or its JSON Lines."""

import json
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from tensorglass.errors import FileError

# What bytes that are not UTF-8 are read as, and half of UTF-16's.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def open_text(path: str) -> TextIO:
    """Open a UTF-8 file, or standard input for "-". It may have a byte-order mark, and any system's line ends."""
    source = sys.stdin.fileno() if path == "-" else path
    return open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-")


def read_text(path: str) -> str:
    """Read a whole file that `open_text` takes."""
    with open_text(path) as file:
        return "".join(line for _, line in _checked_lines(file, "standard input" if path == "-" else path))


def read_texts(file: TextIO, name: str, field: str | None) -> Iterator[str]:
    """Yield each line, the empty ones too. With a `field`, each line that is not blank is JSON that holds a text."""
    for place, line in _checked_lines(file, name):
        if field is None:
            yield line.removesuffix("\n")
        elif line.strip():
            yield _text_in(line, field, place)


def _checked_lines(file: TextIO, name: str) -> Iterator[tuple[str, str]]:
    """Yield each line's place, as an error names it, and the line. Refuse one that is not text."""
    for number, line in enumerate(file, 1):
        place = f"Line {number:,} of '{name}'"
        if _NOT_TEXT.search(line):
            raise FileError(f"{place} is not UTF-8 text, or has a NUL character. Save the file as UTF-8.")
        yield place, line


def _text_in(line: str, field: str, place: str) -> str:
    """Parse a line of JSON that is a string, or an object with one in `field`."""
    try:
        value = json.loads(line.removeprefix("\ufeff"))  # Files that were joined each bring their own mark.
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise FileError(f"{place} is not one JSON value: {reason}.") from None
    if isinstance(value, dict) and field not in value:
        raise FileError(f"{place} has no field '{field}'. Choose among {list(value)[:20]} with --field.")
    text = value[field] if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise FileError(f"{place} should hold a string, not {json.dumps(text)[:80]}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FileError(f"{place} is not valid Unicode, at character {error.start} of its text.") from None
    return text
