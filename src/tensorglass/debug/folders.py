"""Dumps on disk: `FOLDER/run_N/rank_N/iteration_N/`, with a manifest and a `.npy` file for each tensor."""

import dataclasses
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

from tensorglass.debug.iteration import Iteration, Statistics
from tensorglass.errors import FileError, OptionError
from tensorglass.events.requests import current_requests, rank
from tensorglass.memory.views import element_type, view
from tensorglass.system import files
from tensorglass.system.locks import Lock

DUMP_VERSION = 1
MANIFEST, REQUEST_IDS = "manifest.json", "request_ids"
# File systems allow 255 bytes, and a digest and a suffix must fit too.
_MAX_STEM = 200

logger = logging.getLogger("tensorglass")


class DumpWriter:
    def __init__(self, folder: files.Path, model: str = "") -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in os.fspath(folder):
            raise OptionError(f"The folder for dumps should be a path, not {folder!r}.")
        self._folder, self._model = Path(folder).absolute(), model
        self._claims: dict[tuple[int, int], Path] = {}
        self._lock = Lock()

    def claim(self) -> Path:
        """The first run in which this rank has no folder. So ranks share a run without talking, and none overwrites."""
        with self._lock.held:
            if (owner := (os.getpid(), rank())) not in self._claims:
                for run in itertools.count():
                    path = self._folder / f"run_{run}" / f"rank_{owner[1]}"
                    try:
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.mkdir()
                        break
                    except OSError as error:
                        if not path.exists():
                            raise FileError(f"Can't make the folder '{path}': {error.strerror}.") from None
                self._claims[owner] = path
            return self._claims[owner]

    def write(self, iteration: Iteration, raw: bool) -> Path:
        """The folder appears whole, or not at all."""
        path = self.claim() / f"iteration_{iteration.number}"
        partial = path.with_name(f".{path.name}{files.PARTIAL}")
        try:
            partial.mkdir(parents=True)
            self._fill(partial, iteration, raw)
            partial.rename(path)
        except BaseException as error:
            shutil.rmtree(partial, ignore_errors=True)
            if isinstance(error, OSError):
                raise FileError(f"Can't write the dump '{path}': {error.strerror}. Earlier dumps are whole.") from None
            raise
        logger.info("Dumped %d tensors to %s", len(iteration), path)
        return path

    def _fill(self, folder: Path, iteration: Iteration, raw: bool) -> None:
        ids = iteration.request_ids
        is_numbers = all(isinstance(x, int) and abs(x) < 2**63 for x in ids)
        _save(folder / f"{REQUEST_IDS}.npy", np.array(ids, np.int64) if is_numbers else np.array([*map(str, ids)]))
        entries, taken = [], {REQUEST_IDS}
        for name, value in iteration.items():
            statistics = value if isinstance(value, Statistics) else Statistics.of(value)
            entries.append({"name": name, "recomputed": name in iteration.recomputed, **dataclasses.asdict(statistics)})
            if name in iteration.rows:
                entries[-1]["rows"] = iteration.rows[name]
            if isinstance(value, np.ndarray):
                stem = _file_stem(name, taken)
                entries[-1]["file"] = f"{stem}.npy"
                # NumPy's format can't name bfloat16 or the 8-bit floats, so their bits go in as integers.
                bits = value if value.dtype.type.__module__ == "numpy" else value.view(f"u{value.itemsize}")
                _save(folder / f"{stem}.npy", bits)
                if raw:
                    entries[-1]["raw_file"] = f"{stem}.bin"
                    (folder / f"{stem}.bin").write_bytes(bits.tobytes())
        facts = {"version": DUMP_VERSION, "model": self._model, "rank": rank(), "iteration": iteration.number}
        facts |= {"request_ids": ids, "error": iteration.error, "omitted": iteration.omitted, "tensors": entries}
        (folder / MANIFEST).write_text(json.dumps(facts, indent=1))


def _save(path: Path, array: np.ndarray[Any, Any]) -> None:
    """`np.save` reports a full disk without its cause."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view(np.uint8).data)


def _file_stem(name: str, taken: set[str]) -> str:
    """It names no other folder and no hidden file, and differs from the others even where case is ignored."""
    stem = re.sub(r"^[.-]", lambda first: f"%{ord(first[0]):02X}", quote(name, "@", errors="surrogatepass"))
    if not stem or len(stem) > _MAX_STEM or stem.lower() in taken:
        stem = f"{stem[:_MAX_STEM]}+{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"
    taken.add(stem.lower())
    return stem


def dump_tensors(tensors: Mapping[str, Any], folder: files.Path | None = None, raw: bool = False) -> Path:
    """Write tensors of any library as the next iteration in `folder`, and return where they went."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise OptionError("dump_tensors takes a dict from names to tensors.")
    arrays = {name: _copy(tensor) for name, tensor in tensors.items()}
    chosen = folder or os.environ.get("TENSORGLASS_DUMP")
    if not isinstance(chosen, str | os.PathLike | None):
        raise OptionError(f"The folder for dumps should be a path, not {folder!r}.")
    with _choosing.held:
        writer, numbers = _own_writer(os.path.abspath(chosen) if chosen else None)
        number = next(numbers)
    return writer.write(Iteration(number, current_requests(), arrays), raw)


_choosing = Lock()


@functools.cache
def _own_writer(folder: str | None) -> tuple[DumpWriter, Iterator[int]]:
    return DumpWriter(folder or tempfile.mkdtemp(prefix="tensorglass_dumps_")), itertools.count()


def _copy(tensor: Any) -> np.ndarray[Any, Any]:
    if hasattr(tensor, "resolve_neg"):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    array = view(tensor).numpy()
    if array.dtype.kind in "SUMm" or array.dtype.names:
        raise OptionError(f"Only numbers can be dumped, not {array.dtype}.")
    return np.array(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def find_iterations(folder: files.Path) -> list[Path]:
    """Those under `folder`, which may be of any level, in the order of run, rank and iteration."""
    root = Path(folder)
    patterns = (
        MANIFEST,
        f"iteration_*/{MANIFEST}",
        f"rank_*/iteration_*/{MANIFEST}",
        f"run_*/rank_*/iteration_*/{MANIFEST}",
    )
    found = [path.parent for pattern in patterns for path in root.glob(pattern)]
    if not found:
        raise FileError(f"There are no dumps in '{root}'." if root.is_dir() else f"There is no folder '{root}'.")
    return sorted(found, key=lambda path: [int(n) for n in re.findall(r"\d+", str(path.relative_to(root)))])


def load_dumps(folder: files.Path) -> list[Iteration]:
    """The iterations under `folder`. Each array is read when it is asked for, in its true dtype."""
    return [*map(read_iteration, find_iterations(folder))]


def read_iteration(folder: Path) -> Iteration:
    try:
        facts = json.loads((folder / MANIFEST).read_bytes())
        if facts["version"] > DUMP_VERSION:
            raise FileError(f"The dump '{folder}' has version {facts['version']}, which is newer than this release's.")
        entries = {str(entry["name"]): entry for entry in facts["tensors"]}
        recomputed = frozenset(name for name, entry in entries.items() if entry["recomputed"])
        ids, omitted = tuple(facts["request_ids"]), tuple(facts["omitted"])
        rows = {name: (int(x["rows"][0]), [*map(int, x["rows"][1])]) for name, x in entries.items() if "rows" in x}
        return Iteration(facts["iteration"], ids, _Files(folder, entries), recomputed, omitted, facts["error"], rows)
    except FileError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"The manifest in '{folder}' is damaged: {error!r}.") from None


class _Files(Mapping[str, Any]):
    def __init__(self, folder: Path, entries: dict[str, Any]) -> None:
        self._folder, self._entries = folder, entries

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        try:
            if "file" not in entry:
                fields = {field.name: entry[field.name] for field in dataclasses.fields(Statistics)}
                return dataclasses.replace(Statistics(**fields), shape=tuple(entry["shape"]))
            return np.load(self._folder / Path(entry["file"]).name).view(element_type(entry["dtype"]))
        except (OSError, ValueError, EOFError, LookupError, TypeError) as error:
            raise FileError(f"The tensor '{name}' in '{self._folder}' is missing or damaged: {error}.") from None

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
