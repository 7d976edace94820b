"""The compile cache: in memory, and behind that on disk. Whatever goes wrong with the disk only costs time."""

import contextlib
import functools
import hashlib
import json
import logging
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tensorglass.compiler.cache_folder import CacheFolder, Key, cache_path, max_bytes, max_code_bytes
from tensorglass.errors import TensorglassWarning
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.program.encoding import Schema, decode, encode
from tensorglass.system.locks import Lock

# Counted as the entries' size on disk. It holds a few large models, or a thousand kernels.
MAX_MEMORY_BYTES = 8 << 20

logger = logging.getLogger("tensorglass")
Value = TypeVar("Value")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def format_key(key: Key) -> str:
    return "; ".join(f"{name}: {part}" for name, part in key.items())


class Cache:
    """A bounded map from readable keys to compiled values, shared with other processes through a folder.

    The folder is held to `limit` bytes. Within that, what is not a whole engine is held to `code_limit`, if given.
    """

    def __init__(self, path: Path, limit: int, code_limit: int | None = None) -> None:
        self._folder = CacheFolder(path)
        self._limit = limit
        self._code_limit = limit if code_limit is None else code_limit
        self._memory: dict[str, tuple[Any, int]] = {}
        self._memory_bytes = 0
        self._making: weakref.WeakValueDictionary[str, Lock] = weakref.WeakValueDictionary()
        self._lock = Lock()
        self._trimming = Lock()
        self._room = 0  # How much may be written before the folder is measured again.
        self._readable = limit > 0
        self._warned = False
        if self._readable:
            try:
                self._folder.make()
            except OSError as error:
                self._readable = False
                self._warn(error)

    def get(self, key: Key, known: Schema, make: Callable[[], Value]) -> Value:
        """Give the value under `key`, which is made once however many threads and processes ask.

        The key's first part names a family, such as the versions of one model. `known` lists the value's classes.
        """
        name = entry_name(key)
        with self._lock.held:
            making = self._making.setdefault(name, Lock())
        with making.held:
            found = self._memory.get(name) or self._read(name, known)
            if found is None:
                with self._folder.alone_with(name) if self._readable else contextlib.nullcontext():
                    found = self._read(name, known) or self._make(name, key, make)
            else:
                kind, subject = next(iter(key.items()))
                tracing.Span(Kind.CACHE, "cache hit", 0, **{kind: subject}).close()
            self._remember(name, found)
        value: Value = found[0]
        return value

    def relatives(self, key: Key) -> list[Key]:
        """List the other keys of a key's family, the most recently used first."""
        with contextlib.suppress(OSError):
            keys = (entry.key() for entry in self._folder.entries(_family(key))[:64]) if self._readable else ()
            return [other for other in keys if other]
        return []

    def _read(self, name: str, known: Schema) -> tuple[Any, int] | None:
        """Read a value from disk, with its size. None if it is missing or damaged."""
        try:
            contents = self._folder.read(name) if self._readable else None
            return None if contents is None else (decode(contents, known), len(contents))
        except ValueError:
            logger.debug("The cache entry %s is damaged.", name)
            return None

    def _make(self, name: str, key: Key, make: Callable[[], Any]) -> tuple[Any, int]:
        """Make a value and write it to disk. Gives it with its size."""
        value = make()
        contents = encode(value)
        if self._readable and len(contents) <= self._code_limit:
            try:
                self._use_room(self._folder.write(name, key, contents))
            except OSError as error:
                self._warn(error)
        return value, len(contents)

    def _use_room(self, size: int) -> None:
        """Count `size` bytes as written, and trim the folder once the room is used up."""
        # Listing a full folder takes tenths of a second, which each thread of a compilation would otherwise spend.
        with self._trimming.held:
            self._room -= size
            if self._room < 0:
                # Other processes write too, so each takes only a part of the room before it looks again.
                room_for_code = self._code_limit - self._folder.trim(self._code_limit, with_engines=False)
                self._room = min(room_for_code, self._limit - self._folder.trim(self._limit)) // 8

    def _remember(self, name: str, found: tuple[Any, int]) -> None:
        """Keep a value in memory, and evict those that were used longest ago."""
        with self._lock.held:
            self._memory_bytes += found[1] - self._memory.pop(name, (None, 0))[1]
            self._memory[name] = found
            while self._memory_bytes > MAX_MEMORY_BYTES:
                self._memory_bytes -= self._memory.pop(next(iter(self._memory)))[1]

    def _warn(self, error: OSError) -> None:
        with self._lock.held:
            warned = self._warned
            self._warned = True
        if not warned:
            warnings.warn(
                f"The cache in '{self._folder.path}' can't be written ({error.strerror}), so each process will compile "
                "afresh. Set TENSORGLASS_CACHE_DIR to another folder, or TENSORGLASS_CACHE_BYTES=0 to do without.",
                TensorglassWarning,
                stacklevel=2,
            )


def entry_name(key: Key) -> str:
    return f"{_family(key)}-{digest(json.dumps(key).encode())}"


def _family(key: Key) -> str:
    """Digest a key's first part, which starts the names of its entry and of its relatives'."""
    return digest(json.dumps(next(iter(key.items()))).encode())[:8]


_choosing = Lock()
_cache_in = functools.cache(Cache)


def shared_cache() -> Cache:
    """Give the process's cache, for the folder and the limit that the environment names now."""
    with _choosing.held:
        return _cache_in(cache_path(), max_bytes(), max_code_bytes())
