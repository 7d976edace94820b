"""Writes and reads dumps: `FOLDER/run_N/rank_N/iteration_N/`, with a manifest and a `.npy` file for each tensor."""

import functools
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from tensorglass.debug.iteration import Iteration, Statistics, statistics_of
from tensorglass.errors import FileError, OptionError
from tensorglass.events.requests import RequestIds, current_requests, rank
from tensorglass.memory.views import element_type, view
from tensorglass.system import files
from tensorglass.system.locks import Lock
from tensorglass.system.npy import read_npy, write_npy
from tensorglass.system.pages import needing_memory

DUMP_VERSION = 1
MANIFEST = "manifest.json"
REQUEST_IDS = "request_ids"
# File systems allow 255 bytes, and a digest and a suffix must fit too.
_MAX_STEM = 200

logger = logging.getLogger("tensorglass")


class DumpWriter:
    """Writes iterations under one dump folder, in a `run_N/rank_N/` that no other writer uses."""

    def __init__(self, folder: files.Path, model: str = "") -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in os.fspath(folder):
            raise OptionError(f"The folder for dumps should be a path, not {folder!r}.")
        self._folder = Path(folder).absolute()
        self._model = model
        self._rank_folders: dict[tuple[int, int], Path] = {}  # By process id and rank.
        self._lock = Lock()

    def write(self, iteration: Iteration, raw: bool) -> Path:
        """Write an iteration's folder atomically, and return its path. `raw` adds each tensor's bare bytes."""
        path = self._rank_folder() / f"iteration_{iteration.number}"
        partial = path.with_name(f".{path.name}{files.PARTIAL}")
        try:
            partial.mkdir(parents=True)
            self._write_files(partial, iteration, raw)
            partial.rename(path)
        except BaseException as error:
            shutil.rmtree(partial, ignore_errors=True)
            if isinstance(error, OSError):
                raise FileError(f"Can't write the dump '{path}': {error.strerror}. Earlier dumps are whole.") from None
            raise
        logger.info("Dumped %d tensors to %s", len(iteration), path)
        return path

    def _rank_folder(self) -> Path:
        """Give the folder that this process writes to for the current rank, which is made on first use."""
        with self._lock.held:
            own_rank = rank()
            key = (os.getpid(), own_rank)
            if key not in self._rank_folders:
                self._rank_folders[key] = self._make_rank_folder(own_rank)
            return self._rank_folders[key]

    def _make_rank_folder(self, own_rank: int) -> Path:
        """Make a rank's folder in the first run that has none for it.

        In this way ranks share a run without communicating, and none overwrites an earlier dump.
        """
        run = 0
        while True:
            path = self._folder / f"run_{run}" / f"rank_{own_rank}"
            try:
                os.makedirs(files.checked_path(path.parent), exist_ok=True)
                path.mkdir()
                return path
            except OSError as error:
                if not os.path.exists(path):
                    raise FileError(f"Can't make the folder '{path}': {error.strerror}.") from None
            run += 1

    def _write_files(self, folder: Path, iteration: Iteration, raw: bool) -> None:
        """Write an iteration's request ids, tensors and manifest. The manifest's keys are a released format."""
        _save(folder / f"{REQUEST_IDS}.npy", _request_ids_array(iteration.request_ids))
        used_stems = {REQUEST_IDS}
        entries = []
        for name, value in iteration.items():
            entry: dict[str, Any] = {"name": name, "recomputed": name in iteration.recomputed}
            entry |= _statistics_as_json(statistics_of(value))
            if name in iteration.rows:
                entry["rows"] = iteration.rows[name]
            if isinstance(value, np.ndarray):
                entry |= _write_tensor(folder, _file_stem(name, used_stems), value, raw)
            entries.append(entry)
        manifest = {
            "version": DUMP_VERSION,
            "model": self._model,
            "rank": rank(),
            "iteration": iteration.number,
            "request_ids": iteration.request_ids,
            "error": iteration.error,
            "omitted": iteration.omitted,
            "tensors": entries,
        }
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def _request_ids_array(ids: RequestIds) -> np.ndarray[Any, Any]:
    """Convert request ids to an array of int64 if they all fit, and else to one of strings."""
    if all(isinstance(x, int) and abs(x) < 2**63 for x in ids):
        return np.array(ids, np.int64)
    return np.array([str(x) for x in ids])


def _statistics_as_json(statistics: Statistics) -> dict[str, Any]:
    """Convert statistics to their part of a manifest's entry. The keys and their order are a released format."""
    return {
        "dtype": statistics.dtype,
        "shape": statistics.shape,
        "min": statistics.min,
        "max": statistics.max,
        "mean": statistics.mean,
        "nans": statistics.nans,
        "infinities": statistics.infinities,
    }


def _statistics_from_json(entry: Mapping[str, Any]) -> Statistics:
    return Statistics(
        dtype=entry["dtype"],
        shape=tuple(entry["shape"]),
        min=entry["min"],
        max=entry["max"],
        mean=entry["mean"],
        nans=entry["nans"],
        infinities=entry["infinities"],
    )


def _write_tensor(folder: Path, stem: str, array: np.ndarray[Any, Any], raw: bool) -> dict[str, str]:
    """Write a tensor's `.npy` file, and its `.bin` file if `raw`. Return their names, under the manifest's keys."""
    if array.dtype.type.__module__ != "numpy":
        # NumPy's format can't name bfloat16 or the 8-bit floats, so their bits go in as integers.
        array = array.view(f"u{array.itemsize}")
    names = {"file": f"{stem}.npy"}
    _save(folder / names["file"], array)
    if raw:
        names["raw_file"] = f"{stem}.bin"
        (folder / names["raw_file"]).write_bytes(array.tobytes())
    return names


def _save(path: Path, array: np.ndarray[Any, Any]) -> None:
    with path.open("wb") as file:
        write_npy(file, array)


def _file_stem(name: str, used_stems: set[str]) -> str:
    """Escape a tensor's name into a safe and unique file name without a suffix, and add that to `used_stems`.

    The result names no other folder and no hidden file, and differs from the others even where case is ignored.
    """
    stem = quote(name, safe="@", errors="surrogatepass")
    if stem.startswith((".", "-")):
        stem = f"%{ord(stem[0]):02X}{stem[1:]}"
    if not stem or len(stem) > _MAX_STEM or stem.lower() in used_stems:
        digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:16]
        stem = f"{stem[:_MAX_STEM]}+{digest}"
    used_stems.add(stem.lower())
    return stem


def dump_tensors(tensors: Mapping[str, Any], folder: files.Path | None = None, raw: bool = False) -> Path:
    """Write tensors of any library as the next iteration in `folder`, and return where they went."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise OptionError("dump_tensors takes a dict from names to tensors.")
    arrays = {name: _copy_to_numpy(tensor) for name, tensor in tensors.items()}
    chosen = folder or os.environ.get("TENSORGLASS_DUMP")
    if not isinstance(chosen, str | os.PathLike | None):
        raise OptionError(f"The folder for dumps should be a path, not {folder!r}.")
    with _writers_lock.held:
        writer, numbers = _writer_for(os.path.abspath(chosen) if chosen else None)
        number = next(numbers)
    return writer.write(Iteration(number, current_requests(), arrays), raw)


_writers_lock = Lock()


@functools.cache
def _writer_for(folder: str | None) -> tuple[DumpWriter, Iterator[int]]:
    """Give the writer and the iteration counter that `dump_tensors` uses for a folder. None means a temporary one."""
    try:
        folder = folder or tempfile.mkdtemp(prefix="tensorglass_dumps_")
    except OSError as error:
        raise FileError(f"Can't make a temporary folder for dumps: {error.strerror}.") from None
    return DumpWriter(folder), itertools.count()


def _copy_to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """Copy a numeric tensor of any library into a C-contiguous array in the native byte order."""
    if hasattr(tensor, "resolve_neg"):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    array = view(tensor).numpy()
    if array.dtype.kind in "SUMm" or array.dtype.names:
        raise OptionError(f"Only numbers can be dumped, not {array.dtype}.")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.array(array, dtype, order="C")


def find_iterations(folder: files.Path) -> list[Path]:
    """List the iteration folders under `folder`, in the order of run, rank and iteration.

    `folder` may be a whole dump, or one run, rank or iteration of it.
    """
    root = Path(folder)
    patterns = (
        MANIFEST,
        f"iteration_*/{MANIFEST}",
        f"rank_*/iteration_*/{MANIFEST}",
        f"run_*/rank_*/iteration_*/{MANIFEST}",
    )
    if not os.path.isdir(root):
        raise FileError(f"There is no folder '{root}'.")
    found = [path.parent for pattern in patterns for path in root.glob(pattern)]
    if not found:
        raise FileError(f"There are no dumps in '{root}'.")

    def numbers_in(path: Path) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", str(path.relative_to(root)))]

    return sorted(found, key=numbers_in)


def load_dumps(folder: files.Path) -> list[Iteration]:
    """Load the iterations that were dumped under `folder`. Each array is read on access, in its true dtype."""
    return [read_iteration(path) for path in find_iterations(folder)]


def read_iteration(folder: Path) -> Iteration:
    """Read one iteration's manifest. Its tensors stay on disk until they are accessed."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["version"]
        if version > DUMP_VERSION:
            raise FileError(f"The dump '{folder}' has version {version}, which is newer than this release's.")
        entries = {str(entry["name"]): entry for entry in manifest["tensors"]}
        return Iteration(
            tensors=_DumpedTensors(folder, entries),
            recomputed=frozenset(name for name, entry in entries.items() if entry["recomputed"]),
            request_ids=tuple(manifest["request_ids"]),
            omitted=tuple(manifest["omitted"]),
            rows={name: _rows_from_json(entry["rows"]) for name, entry in entries.items() if "rows" in entry},
            number=manifest["iteration"],
            error=manifest["error"],
        )
    except FileError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"The manifest in '{folder}' is damaged: {error!r}.") from None


def _rows_from_json(rows: Any) -> tuple[int, list[int]]:
    """Read a tensor's token axis, and how many rows each request has along it."""
    return int(rows[0]), [int(count) for count in rows[1]]


class _DumpedTensors(Mapping[str, Any]):
    """A dumped iteration's tensors by name, each read from its file on access, or its statistics if it has no file."""

    def __init__(self, folder: Path, entries: dict[str, Any]) -> None:
        self._folder = folder
        self._entries = entries

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        try:
            if "file" not in entry:
                return _statistics_from_json(entry)
            path = self._folder / Path(entry["file"]).name
            with path.open("rb") as file, needing_memory(f"read '{path}'"):
                array = read_npy(file, path.stat().st_size).view(element_type(entry["dtype"]))
                if file.read(1) or list(array.shape) != entry["shape"]:
                    raise ValueError("its header disagrees with its size or with the manifest")
            return array
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise FileError(f"The tensor '{name}' in '{self._folder}' is missing or damaged: {error}.") from None

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
