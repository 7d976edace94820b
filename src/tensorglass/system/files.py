"""Writes files atomically, and recognises file formats by their first bytes."""

import contextlib
import enum
import errno
import os
from collections.abc import Iterator
from typing import BinaryIO

from tensorglass.errors import FileError

PARTIAL = ".partial"
Path = str | os.PathLike[str]


def checked_path(path: Path) -> str:
    """Give a path as a string. Raise `OSError`, and not Python's `ValueError`, if no file can have such a name."""
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(path):
            return os.fspath(path)
    raise OSError(errno.EINVAL, "No file's name can have one of these characters")


@contextlib.contextmanager
def atomic_write(path: Path, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block ends without an exception.

    A reader finds the old file or the new one, whole. If `durable`, the data is synced first, so that this holds
    after a power cut too.
    """
    path = os.path.realpath(checked_path(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(0, "It is not a regular file", path)  # A rename would replace a device or a pipe.
    partial = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def make_folder(path: Path) -> None:
    """Create a folder and its parents if they are missing, or raise `FileError`."""
    try:
        os.makedirs(checked_path(path), exist_ok=True)
    except OSError as error:
        raise FileError(f"Can't make the folder '{os.fspath(path)}': {error.strerror}.") from None


def write_bytes(path: Path, data: bytes) -> None:
    """Replace the file at `path` with `data` atomically, or raise `FileError`."""
    try:
        with atomic_write(path) as file:
            file.write(data)
    except OSError as error:
        raise FileError(f"Can't write '{os.fspath(path)}': {error.strerror}.") from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


class FileKind(enum.Enum):
    """A file format that can be told from its first bytes. It prints as words that follow "it is" in a message."""

    EMPTY = "empty"
    ENGINE = "a Tensorglass engine"
    ONNX = "an ONNX model"
    ORT = "in ONNX Runtime's own .ort format"
    SAFETENSORS = "a safetensors file"
    NUMPY = "a NumPy array"
    ZIP = "a zip archive, such as a PyTorch checkpoint, a .pt2 or a .npz"
    GZIP = "compressed with gzip"
    GGUF = "a GGUF model"
    PICKLE = "a pickle"
    LFS_POINTER = "a Git LFS pointer. Run `git lfs pull` to fetch the real file"
    WEB_PAGE = "a web page, perhaps from a download that failed"

    def __str__(self) -> str:
        return self.value


_SIGNATURES = {
    b"version https://git-lfs": FileKind.LFS_POINTER,
    b"\x89TGLASS": FileKind.ENGINE,
    b"\x93NUMPY": FileKind.NUMPY,
    b"PK\x03\x04": FileKind.ZIP,
    b"\x1f\x8b": FileKind.GZIP,
    b"GGUF": FileKind.GGUF,
    b"<!doctype html": FileKind.WEB_PAGE,
    b"<html": FileKind.WEB_PAGE,
    **{bytes([0x80, protocol]): FileKind.PICKLE for protocol in range(2, 6)},
}


def recognise(start: bytes) -> FileKind | None:
    """Tell a file's format from its first 32 bytes. Return None if it is unknown."""
    if not start:
        return FileKind.EMPTY
    if start[4:8] == bytes(4) and start[8:].lstrip().startswith(b"{"):  # A 64-bit length, and then a JSON object.
        return FileKind.SAFETENSORS
    if start[4:8] == b"ORTM":  # A FlatBuffer's file identifier.
        return FileKind.ORT
    if start[0] == 8 and start[2:3] in (b"\x12", b"\x1a", b":"):
        return FileKind.ONNX
    text = start.lstrip().lower()
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature) or text.startswith(signature):
            return kind
    return None
