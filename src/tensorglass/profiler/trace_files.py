"""Saves a trace in the format that a path asks for, and loads one from a file of any format that we read."""

import gzip
import io
import json
import os
import socket
import time
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any

from tensorglass.errors import FileError, OutOfMemory
from tensorglass.events.collector import Limits
from tensorglass.events.events import Trace
from tensorglass.profiler import chrome, kineto
from tensorglass.profiler.rows import rows_of
from tensorglass.profiler.tables import profile_table
from tensorglass.system import files

# The limit on a trace's text, once it is decompressed. Reading takes about ten times as much memory.
MAX_TRACE_BYTES = 1 << 30
# A read allocates all that it is asked for before it finds the file's end.
_PIECE_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"


def save_trace(trace: Trace, path: Path) -> Path:
    """Write a trace in the format that the path's suffix names, and return the file's path.

    A folder, or a path without a suffix, is taken as a log folder for XProf.
    """
    if os.path.isdir(path) or not path.suffix:
        run = time.strftime("%Y_%m_%d_%H_%M_%S", time.localtime(trace.wall_start // 10**9))
        path = path / "plugins/profile" / run / f"{socket.gethostname()}.xplane.pb"
        files.make_folder(path.parent)
    if path.name.endswith(".xplane.pb"):
        from tensorglass.profiler.xplane import write_xspace

        try:
            data = write_xspace(trace)
        except ValueError as error:
            raise FileError(f"An XSpace can't hold this profile's times or ids: {error}.") from None
    elif path.name.endswith(".json"):
        data = chrome.write_chrome(trace)
    elif path.name.endswith(".json.gz"):
        data = gzip.compress(chrome.write_chrome(trace), compresslevel=3)
    else:
        raise FileError(f"'{path}' should end in .json, .json.gz or .xplane.pb, or be a folder.")
    files.write_bytes(path, data)
    return path


def load_trace(path: str, limits: Limits) -> Trace:
    """Read a trace from a file, or from the latest run in a log folder. Any fault in it is raised as a `FileError`."""
    runs = Path(path).glob("plugins/profile/*/*.xplane.pb") if os.path.isdir(path) else ()
    name = str(max(runs, default=path))
    try:
        trace = _parse(_read_bytes(name), name, limits)
        # Build a table, so that nonsense is found now and blamed on the file.
        profile_table(trace, rows_of(trace), by="kernel", limit=1)
    except FileError:
        raise
    except MemoryError as error:
        raise OutOfMemory(f"There is not enough memory to read '{name}'.") from error
    except Exception as error:
        raise FileError(f"'{name}' can't be read as a profile: {_describe_fault(error)}.") from None
    return trace


def _describe_fault(error: Exception) -> str:
    """Say what is wrong with a profile's file, given the error that parsing it raised."""
    if isinstance(error, TypeError | AttributeError):
        return "one of its fields has the wrong type"
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return str(error).rstrip(".") or type(error).__name__


def _read_bytes(name: str) -> bytes:
    """Read a file, decompressing it if it is gzipped. More than `MAX_TRACE_BYTES` is an error."""
    try:
        with open(files.checked_path(name), "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_TRACE_BYTES
            is_gzipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if is_gzipped else file
            data = io.BytesIO()
            while not too_large and (piece := stream.read(_PIECE_BYTES)):
                data.write(piece)
                too_large = data.tell() > MAX_TRACE_BYTES
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"'{name}' is truncated or damaged: {error}.") from None
    except OSError as error:
        raise FileError(f"Can't read '{name}': {error.strerror}.") from None
    if too_large:
        raise FileError(f"'{name}' is past the limit of {MAX_TRACE_BYTES:,} bytes.")
    return data.getvalue()


def _parse(data: bytes, name: str, limits: Limits) -> Trace:
    """Parse a file's bytes as an XSpace or a Chrome trace of ours, or as a trace of PyTorch's."""
    if name.endswith(".pb") and data:
        from tensorglass.profiler.xplane import read_xspace

        return read_xspace(data)
    if other_format := files.recognise(data[:32]):
        raise ValueError(f"it is {other_format}")
    text = data.decode(json.detect_encoding(data), errors="replace")
    document = _parse_json(text)
    if isinstance(document, list):
        document = {"traceEvents": document}
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ValueError("it has no list of 'traceEvents'")
    if "tensorglass" in document:
        return chrome.read_chrome(json.loads(text))  # Parsed again, for floats in place of Decimals.
    return kineto.read_kineto(document["traceEvents"], int(document.get("baseTimeNanoseconds", 0)), limits)


def _parse_json(text: str) -> Any:
    """Parse JSON with Decimals for its floats. If that fails, say whether it is truncated or damaged."""
    try:
        # PyTorch writes control characters in names as they are.
        return json.loads(text, strict=False, parse_float=Decimal)
    except json.JSONDecodeError as error:
        fails_at_end = error.pos >= len(text.rstrip()) - 8
        if fails_at_end or error.msg.startswith("Unterminated"):
            raise ValueError("it is truncated") from None
        raise ValueError(f"its JSON is damaged at line {error.lineno}: {error.msg}") from None
