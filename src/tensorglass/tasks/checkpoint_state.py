"""Tells whether a checkpoint's files have changed, without reading them and without PyTorch."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

_ADAPTER_CONFIG = "adapter_config.json"
# The one subfolder from which Transformers reads anything for a model or its tokenizer.
_TEMPLATES = "additional_chat_templates"
# Saving a compiled model into its checkpoint's folder changes nothing that is compiled.
_IGNORED_SUFFIXES = (".tg", ".partial")


@dataclass(frozen=True)
class CheckpointState:
    """The folders that a checkpoint is loaded from, and each of their files' size, inode and times of change."""

    folders: tuple[str, ...]
    files: dict[str, tuple[int, ...]]
    # The folders that are snapshots in the hub's cache. Each stands for one commit.
    snapshots: tuple[str, ...]

    def is_unchanged_since(self, earlier: "CheckpointState") -> bool:
        """Tell whether the files are as they were, but for those that have been downloaded into a snapshot."""
        kept = {x: stamp for x, stamp in self.files.items() if x in earlier.files or not x.startswith(self.snapshots)}
        return self.folders == earlier.folders and kept == earlier.files


def checkpoint_state(name: str, revision: str | None) -> CheckpointState | None:
    """Look at a model's folder or its snapshot of `revision`, and for an adapter at its base model's too.

    The hub is asked which commit `revision` is now, as Transformers asks it. Returns None if anything can't be found.
    """
    names = [name]
    folders = []
    snapshots = []
    files: dict[str, tuple[int, ...]] = {}
    try:
        for each in names:
            is_local = os.path.isdir(each)
            folder = Path(each).resolve() if is_local else _snapshot(each, revision)
            folders.append(str(folder))
            if not is_local:
                snapshots.append(str(folder))
            files |= _stamps(folder) | _stamps(folder / _TEMPLATES)
            if each == name and (folder / _ADAPTER_CONFIG).exists():
                base = json.loads((folder / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
                names += [base] if base != name else []
    except Exception:  # The hub's client raises many kinds. Loading the model will meet the same fault, and name it.
        return None
    return CheckpointState(tuple(folders), files, tuple(snapshots))


def _snapshot(name: str, revision: str | None) -> Path:
    with contextlib.suppress(EntryNotFoundError):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    return Path(hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)).parent


def _stamps(folder: Path) -> dict[str, tuple[int, ...]]:
    """Describe each file in a folder. Unlike the time of modification, that of a change of status can't be set back."""
    paths = (x for x in sorted(folder.glob("*")) if x.is_file() and x.suffix not in _IGNORED_SUFFIXES)
    statuses = {str(path): path.stat() for path in paths}
    return {path: (x.st_size, x.st_ino, x.st_mtime_ns, x.st_ctime_ns) for path, x in statuses.items()}
