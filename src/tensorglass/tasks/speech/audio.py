"""Reads whatever a user passes as a recording, a block of samples at a time."""

import contextlib
import io
import os
from collections.abc import Generator, Iterator
from typing import Any

from tensorglass.errors import FileError, InputError, UnsupportedSystem
from tensorglass.system.files import checked_path
from tensorglass.tasks.speech.samples import Samples, array_blocks


def read_blocks(audio: Any) -> Generator[Samples, None, None]:
    """Yield the samples of a local file's path, a binary file object, a file's bytes, or an array of samples."""
    if isinstance(audio, str | os.PathLike):
        name = f"'{os.fspath(audio)}'"
        # Python opens the path, since FFmpeg would take it for a URL.
        with _reading(name), open(checked_path(audio), "rb") as file:
            yield from _file_blocks(file, name)
    elif isinstance(audio, bytes | bytearray):
        yield from read_blocks(io.BytesIO(audio))
    elif isinstance(audio, io.TextIOBase):
        raise InputError("The sound file is open as text. Open it in binary mode, with 'rb'.")
    elif hasattr(audio, "read"):
        with _reading("the recording"):
            yield from _file_blocks(audio, "the recording")
    else:
        yield from array_blocks(audio)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn the operating system's errors into `FileError`."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Can't read {name}: {error.strerror or error}.") from None


def _file_blocks(file: Any, name: str) -> Iterator[Samples]:
    try:
        from tensorglass.tasks.speech.sound_files import SoundFile
    except ModuleNotFoundError as error:
        raise UnsupportedSystem(
            f"Sound files need the package {error.name}. Install Tensorglass's extra 'speech', or pass samples."
        ) from None
    return SoundFile(file, name).blocks()
