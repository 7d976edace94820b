"""Writes a report page, without destroying any other file."""

import os

from tensorglass.errors import FileError
from tensorglass.system.files import Path, write_text

# The page of every release starts with the first of these, and has the others within its first bytes.
_DOCTYPE = b"<!doctype html>"
_MARKS = (b"<title>Tensorglass</title>", b'http-equiv="Content-Security-Policy"')
_HEAD_BYTES = 1024


def check_page_path(path: Path) -> None:
    """Raise `FileError` if `path` is a file other than a report page. An empty one, as `mkstemp` makes, passes."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"A page is saved to a path, not to a {type(path).__name__}.")
    name = os.fspath(path)
    if not os.path.isfile(path):
        return
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise FileError(f"Can't read '{name}' to see whether it is a report page: {error.strerror}.") from None
    is_page = head.startswith(_DOCTYPE) and all(mark in head for mark in _MARKS)
    if head and not is_page:
        raise FileError(f"'{name}' is not a report page, so it is left as it is. Choose another name, or remove it.")


def write_page(path: Path, page: str) -> None:
    """Write a page to a new file, or in place of another report page."""
    check_page_path(path)
    write_text(path, page)
