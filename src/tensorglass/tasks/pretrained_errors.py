"""Turns Transformers' failures to load a checkpoint into errors that name the cause. This needs PyTorch."""

import contextlib
import json
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors

from tensorglass.errors import FileError, OutOfMemory
from tensorglass.system.files import FileKind, recognise
from tensorglass.tables import first_line

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


@contextlib.contextmanager
def explaining_failures(name: str, purpose: str) -> Iterator[None]:
    """Turn any error in the block into one that says why `name` can't be loaded as `purpose`."""
    try:
        with explaining_lack_of_memory(f"load '{name}'"):
            yield
    except OutOfMemory:
        raise
    except Exception as error:  # The hub's client raises many kinds, for a wrong name as for a lost connection.
        folder = Path(name)
        reason = _failed_conversion(error) or _damaged_index(folder, error) or _damaged_shard(folder, error)
        raise FileError(f"Can't load '{name}' as {purpose}: {reason or first_line(error)}") from None


@contextlib.contextmanager
def explaining_lack_of_memory(purpose: str) -> Iterator[None]:
    """Raise `OutOfMemory` for any error in the block that began with a refusal of memory, needed to do `purpose`."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            # PyTorch and safetensors have no type for this, and quote the system's message.
            if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
                raise OutOfMemory(f"There is not enough memory to {purpose}: {first_line(cause)}") from None
            cause = cause.__cause__
        raise


def check_loaded_keys(name: str, purpose: str, loading_info: Mapping[str, Any], optional: tuple[str, ...]) -> None:
    """Raise `FileError` if the checkpoint has a weight of a wrong shape, or lacks one that is not `optional`."""
    if mismatched := sorted(loading_info["mismatched_keys"]):
        key, stored, expected = mismatched[0]
        others = f" {len(mismatched) - 1} more weights have a wrong shape." if mismatched[1:] else ""
        raise FileError(
            f"In '{name}', the weight {key} has the shape {list(stored)}, but its config.json calls for "
            f"{list(expected)}.{others} Check that the files are of one model."
        )
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith(optional)):
        raise FileError(f"'{name}' lacks weights that {purpose} needs, such as {missing[0]}.")


def _failed_conversion(error: Exception) -> str | None:
    """Name the weight that Transformers could not fuse. Its error only refers to a report, which it may not show."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if failures := getattr(frame.f_locals.get("loading_info"), "conversion_errors", None):
            return f"the tensors that make up {min(failures)} are not all there, or have shapes that don't fit."
    return None


def _damaged_index(folder: Path, error: Exception) -> str | None:
    """Name the list of a folder's shards, if that is the text which `error` says is not JSON."""
    if isinstance(error, json.JSONDecodeError):
        for index in (folder / name for name in _INDEXES):
            if index.is_file() and index.read_text("utf-8", "replace") == error.doc:
                return f"{index.name} is truncated or damaged ({error}). Download or copy it again."
    return None


def _damaged_shard(folder: Path, error: Exception) -> str | None:
    """Say which of a folder's files of weights is missing or can't be read, if `error` may be about that."""
    if not isinstance(error, FileNotFoundError | safetensors.SafetensorError):
        return None
    for shard in _shards_in(folder):
        if not shard.is_file():
            return f"its shard {shard.name} is missing. Download or copy it again."
        if shard.suffix == ".safetensors" and (fault := _fault_of(shard)):
            return f"{shard.name} {fault}."
    return None


def _shards_in(folder: Path) -> list[Path]:
    for index in _INDEXES:
        with contextlib.suppress(OSError, ValueError, LookupError):
            return sorted({folder / name for name in json.loads((folder / index).read_bytes())["weight_map"].values()})
    return sorted(folder.glob("*.safetensors"))


def _fault_of(shard: Path) -> str | None:
    try:
        with safetensors.safe_open(shard, "pt"):
            return None
    except safetensors.SafetensorError as error:
        with shard.open("rb") as file:
            kind = recognise(file.read(32))
        if kind in (None, FileKind.SAFETENSORS):
            return f"is truncated or damaged ({first_line(error)}). Download or copy it again"
        return f"is {kind}"
