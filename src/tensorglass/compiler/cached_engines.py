"""Whole engine files in the compile cache, weights and all.

Each lies beside an ordinary entry of the same name, which has its key, and its size and time of writing as contents.
So a file that has been changed since is not used.
"""

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from tensorglass.compiler.cache import entry_name
from tensorglass.compiler.cache_folder import CacheFolder, Key, cache_path, max_bytes
from tensorglass.errors import FileError
from tensorglass.memory.pictures import format_bytes

# A cache must not be what fills the disk.
SPARE_DISK_BYTES = 256 << 20


def find_engine(key: Key) -> Path | None:
    """Give the path of the engine that was stored under `key`, if it is still as it was, and mark it as used."""
    folder = CacheFolder(cache_path())
    name = entry_name(key)
    with contextlib.suppress(OSError, ValueError):
        folder.make()
        if folder.read(name) == _stamp(folder.engine_path(name)) and folder.use_engine(name):
            return folder.engine_path(name)
    return None


def store_engine(key: Key, least_bytes: int, save: Callable[[Path], Path]) -> Path:
    """Have `save` write an engine of at least `least_bytes`, and evict what was used longest ago to make room.

    `save` returns where it wrote. Raises `OSError` with the reason if the engine can't be kept, and leaves no file.
    """
    folder = CacheFolder(cache_path())
    name = entry_name(key)
    path = folder.engine_path(name)
    limit = max_bytes()
    _check_limit(least_bytes, limit)
    folder.make()
    free = shutil.disk_usage(folder.path).free
    if least_bytes + SPARE_DISK_BYTES > free:
        raise FileError(f"It takes {format_bytes(least_bytes)}, and the disk has only {format_bytes(free)} free.")
    folder.trim(limit - least_bytes)
    try:
        save(path).replace(path)
        path.chmod(0o600)
        entry_bytes = folder.write(name, key, _stamp(path))
        _check_limit(path.stat().st_size + entry_bytes, limit)
    except BaseException:
        folder.remove(name)
        raise
    folder.trim(limit)
    return path


def _check_limit(size: int, limit: int) -> None:
    if size > limit:
        raise FileError(f"It takes {format_bytes(size)}, and TENSORGLASS_CACHE_BYTES allows {format_bytes(limit)}.")


def _stamp(path: Path) -> bytes:
    status = path.stat()
    return json.dumps([status.st_size, status.st_mtime_ns]).encode()
