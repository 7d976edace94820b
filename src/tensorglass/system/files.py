"""Writes files atomically, and recognises file formats by their first bytes."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from tensorglass.errors import FileError

PARTIAL = ".partial"
Path = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` if the block ends without an exception.

    A reader finds the old file or the new one, whole. If `durable`, the data is synced first, so that this holds
    after a power cut too.
    """
    path = os.path.realpath(path)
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
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise FileError(f"Can't make the folder '{os.fspath(path)}': {error.strerror}.") from None


def write_bytes(path: Path, data: bytes) -> None:
    """Replace the file at `path` with `data` atomically, or raise `FileError`."""
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise FileError(f"Can't write '{os.fspath(path)}': {error.strerror}.") from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the real file",
    b"\x89TGLASS": "a Tensorglass engine",
    b"\x93NUMPY": "a NumPy array",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, a .pt2 or a .npz",
    b"\x1f\x8b": "compressed with gzip",
    b"GGUF": "a GGUF model",
    b"<!doctype html": "a web page, perhaps from a download that failed",
    b"<html": "a web page, perhaps from a download that failed",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


def recognise(start: bytes) -> str | None:
    """Describe a file's format from its first 32 bytes, in words that follow "it is". Return None if it is unknown."""
    if not start:
        return "empty"
    if start[4:10] == b'\0\0\0\0{"':
        return "a safetensors file"
    if start[0] == 8 and start[2:3] in (b"\x12", b"\x1a", b":"):
        return "an ONNX model"
    text = start.lstrip().lower()
    for signature, description in _SIGNATURES.items():
        if start.startswith(signature) or text.startswith(signature):
            return description
    return None
