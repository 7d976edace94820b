"""The cache on disk. An entry is one file: a line with its readable key, a line with a digest, and the contents.

An entry may have an engine file beside it, which `cached_engines.py` describes.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tensorglass.errors import OptionError
from tensorglass.system.files import PARTIAL, atomic_write

# Room for the engines of a few language models of 7B parameters.
DEFAULT_MAX_BYTES = 16 << 30
# The code of some hundreds of models. Finding the oldest entries reads the listing, which stays quick at this size.
DEFAULT_MAX_CODE_BYTES = 256 << 20
# A process that is stopped while it compiles delays the others by this much, and no more.
MAX_WAIT_SECONDS = 120
# No write takes this long, so an older partial file was left by a process that was killed.
PARTIAL_SECONDS = 600
_SUFFIX = ".entry"
_ENGINE_SUFFIX = ".tg"
_MAX_KEY_BYTES = 1 << 20

Key = dict[str, str]


@dataclass(frozen=True)
class CacheEntry:
    """One file of the cache, with its size and the time of its last use."""

    path: Path
    size: int
    used: float

    @property
    def is_engine(self) -> bool:
        return self.path.suffix == _ENGINE_SUFFIX

    def key(self) -> Key:
        """Read the entry's key. It is empty if the entry is damaged or gone."""
        entry = self.path.with_suffix(_SUFFIX)  # An engine's key is in the entry beside it.
        with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError), entry.open("rb") as file:
            return {name: str(part) for name, part in json.loads(file.readline(_MAX_KEY_BYTES)).items()}
        return {}


def cache_path() -> Path:
    """Give the cache's folder, under `TENSORGLASS_CACHE_DIR` or else the system's usual place."""
    if not (root := os.environ.get("TENSORGLASS_CACHE_DIR")):
        usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        chosen = os.environ.get("XDG_CACHE_HOME", "")
        root = os.path.join(chosen if os.path.isabs(chosen) else usual, "tensorglass")
    # A folder of our own, since the one that the user names may hold other things, or be shared with other users.
    return Path(os.path.abspath(os.path.expanduser(root)), f"compiled-{os.geteuid()}")


def max_bytes() -> int:
    """Give the cache's limit on disk, from `TENSORGLASS_CACHE_BYTES`."""
    return _limit(DEFAULT_MAX_BYTES)


def max_code_bytes() -> int:
    """Give the limit for all but whole engines, which is lower unless the user has set one."""
    return _limit(DEFAULT_MAX_CODE_BYTES)


def _limit(default: int) -> int:
    text = os.environ.get("TENSORGLASS_CACHE_BYTES", "").strip() or str(default)
    if not text.isdecimal():
        raise OptionError(f"TENSORGLASS_CACHE_BYTES is {text!r}. Set it to a whole number of bytes, or unset it.")
    return int(text)


class CacheFolder:
    """Reads, writes and evicts the files of one cache. Its methods raise `OSError` where the disk refuses."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._locks: int | None = None

    def make(self) -> None:
        """Create the folder. Entries are machine code, so a folder that another user could write to is refused."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(self.path.stat()):
            raise PermissionError(errno.EACCES, "Another user owns it or may write to it")

    def read(self, name: str) -> bytes | None:
        """Read an entry and mark it as used. None if it is missing, and `ValueError` if it is damaged."""
        try:
            with (self.path / (name + _SUFFIX)).open("rb") as file:
                trusted = _is_private(os.fstat(file.fileno()))
                data = file.read()
                with contextlib.suppress(OSError):
                    os.utime(file.fileno(), ns=(time.time_ns(),) * 2)
        except OSError:
            return None
        key, digest, contents = data.split(b"\n", 2)
        if not trusted or digest != _digest(name, key, contents):
            raise ValueError("its digest differs")
        return contents

    def write(self, name: str, key: Key, contents: bytes) -> int:
        """Write an entry, whole or not at all. Returns its size."""
        self.make()
        line = json.dumps(key).encode()
        path = self.path / (name + _SUFFIX)
        with atomic_write(path, 0o600, durable=False) as file:  # The digest tells if a power cut spoils it.
            os.fchmod(file.fileno(), 0o600)
            size = file.write(b"\n".join([line, _digest(name, line, contents), contents]))
            file.flush()
            os.utime(file.fileno(), ns=(time.time_ns(),) * 2)  # The file system's own clock is too coarse to order by.
        return size

    def engine_path(self, name: str) -> Path:
        return self.path / (name + _ENGINE_SUFFIX)

    def use_engine(self, name: str) -> bool:
        """Mark an entry's engine as used, and leave its time of writing. Returns whether it can be trusted."""
        status = self.engine_path(name).stat()
        with contextlib.suppress(OSError):
            os.utime(self.engine_path(name), ns=(time.time_ns(), status.st_mtime_ns))
        return _is_private(status)

    def remove(self, name: str) -> None:
        """Remove an entry, and its engine if it has one."""
        for suffix in _SUFFIX, _ENGINE_SUFFIX:
            (self.path / (name + suffix)).unlink(missing_ok=True)

    @contextlib.contextmanager
    def alone_with(self, name: str) -> Iterator[None]:
        """Hold an entry's lock against other processes for the length of a `with` block.

        After `MAX_WAIT_SECONDS`, or where files can't be locked, it goes on without, so two may make the same entry.
        """
        place = int(name[-12:], 16)
        held = None
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while held is None and time.monotonic() < deadline:
            try:
                # Never closed: closing any descriptor of a file drops all the process's locks on it.
                self._locks = self._locks or os.open(self.path / "locks", os.O_RDWR | os.O_CREAT, 0o600)
            except OSError:
                break
            try:
                fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                held = self._locks
            except (BlockingIOError, PermissionError):
                time.sleep(0.005)
            except OSError:
                break
        try:
            yield
        finally:
            if held is not None:
                fcntl.lockf(held, fcntl.LOCK_UN, 1, place)

    def entries(self, prefix: str = "", suffixes: tuple[str, ...] = (_SUFFIX, _ENGINE_SUFFIX)) -> list[CacheEntry]:
        """List the entries whose names start with `prefix`, the most recently used first."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for file in listing:
                if file.name.startswith(prefix) and file.name.endswith(suffixes):
                    with contextlib.suppress(FileNotFoundError):
                        status = file.stat()
                        last_read = status.st_atime if file.name.endswith(_ENGINE_SUFFIX) else 0
                        found.append(CacheEntry(Path(file.path), status.st_size, max(status.st_mtime, last_read)))
        return sorted(found, key=lambda entry: -entry.used)

    def trim(self, limit: int, with_engines: bool = True) -> int:
        """Remove the entries that were used longest ago, down to `limit` bytes. Returns the bytes that are left."""
        for partial in self.entries(".", (PARTIAL,)):
            if partial.used < time.time() - PARTIAL_SECONDS:
                partial.path.unlink(missing_ok=True)
        entries = self.entries() if with_engines else self.entries(suffixes=(_SUFFIX,))
        total = sum(entry.size for entry in entries)
        # A full cache gives up an eighth of its small entries, or else every later write would have to list them all.
        most = len(entries) - (len(entries) // 8 if total > limit and not with_engines else 0)
        while entries and (total > limit or len(entries) > most or not limit):
            total -= entries[-1].size
            entries.pop().path.unlink(missing_ok=True)
        return total


def _is_private(status: os.stat_result) -> bool:
    """Whether this user owns a file, and no other can write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _digest(name: str, key: bytes, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + key + contents).hexdigest().encode()
