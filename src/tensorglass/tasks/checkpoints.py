"""Works out which checkpoint a model in memory was loaded from.

Transformers keeps the name of the repository or folder, but not the revision, the subfolder or the `cache_dir`. So the
candidates are the checkpoints on this machine under that name. Unless it converts them, Transformers leaves the weights
mapped from their file, which then shows the right one. Otherwise they are told apart by their sizes and their weights.
"""

import bisect
import contextlib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import safetensors
import torch

from tensorglass.weights.concatenation import tensors_in
from tensorglass.weights.lazy import LazyTensor

# The settings by which a configuration file shows that it is another model's.
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer")
# Deep enough for "runs/first/checkpoint-500", and no search through a whole disk.
MAX_SUBFOLDER_DEPTH = 3
# Training changes nearly every row of the embedding table, so a few tell two checkpoints apart.
SAMPLED_ROWS = 8


@dataclass(frozen=True)
class PretrainedCheckpoint:
    """One checkpoint under a name. `root` is the user's folder, or the hub cache's snapshot of `revision`."""

    root: Path
    revision: str | None
    subfolder: str

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    @property
    def cache(self) -> Path | None:
        """The hub cache that holds this, laid out as `cache/repository/snapshots/revision`."""
        return self.root.parents[2] if self.revision else None


def files_behind(model: torch.nn.Module) -> set[Path]:
    """Find the files that a model's parameters are mapped from. Only Linux tells."""
    stored = (x.stored if isinstance(x, LazyTensor) else x for x in model.parameters())
    addresses = sorted(tensor.data_ptr() for x in stored for tensor in tensors_in(x))
    files = set()
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            span, *_, name = line.rstrip(b"\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            holds_parameter = bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end)
            if holds_parameter and name.startswith(b"/"):
                files.add(Path(os.fsdecode(name)))
    return files


def find_checkpoints(model: Any, mapped_files: Collection[Path]) -> list[PretrainedCheckpoint]:
    """List the checkpoints on this machine that `model` may have been loaded from."""
    under_name = _checkpoints_under(model.name_or_path, mapped_files)
    found = [x for x in under_name if not is_of_another_model(x.folder, model)]
    if sources := [x for x in found if _holds_any(x.folder, mapped_files)]:
        return sources
    # Neither of these can rule all of them out, since the model may have been made from a configuration, or trained.
    found = [x for x in found if _has_weights(x.folder)] or found
    if len(found) > 1:
        found = [x for x in found if _has_same_embeddings(x.folder, model) is not False] or found
    return found


def has_weights_of(checkpoint: PretrainedCheckpoint, model: Any, mapped_files: Collection[Path]) -> bool:
    """Tell whether the checkpoint is known to hold the weights that `model` was loaded with."""
    return _holds_any(checkpoint.folder, mapped_files) or bool(_has_same_embeddings(checkpoint.folder, model))


def is_of_another_model(folder: Path, model: Any) -> bool:
    """Tell whether `folder` has a configuration whose sizes are not the model's."""
    try:
        stored = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    # A multimodal checkpoint may have been loaded whole, or as its language model alone.
    parts = [stored, stored.get("text_config")] if isinstance(stored, dict) else []
    return not any(_has_sizes(model.config, part) for part in parts if isinstance(part, dict))


def _has_sizes(config: Any, stored: dict[str, Any]) -> bool:
    return all(stored[name] == getattr(config, name, stored[name]) for name in _SIZES if name in stored)


def _checkpoints_under(name: str, mapped_files: Collection[Path]) -> list[PretrainedCheckpoint]:
    roots: dict[Path, str | None]
    if os.path.isdir(name):
        roots = {Path(name): None}
    else:
        default = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        repositories = {default} | {x for file in mapped_files for x in file.parents if x.name == default.name}
        roots = {snapshot: snapshot.name for x in sorted(repositories) for snapshot in sorted(x.glob("snapshots/*"))}
    return [
        PretrainedCheckpoint(root, revision, subfolder="/".join(path.parent.relative_to(root).parts))
        for root, revision in roots.items()
        for depth in range(MAX_SUBFOLDER_DEPTH + 1)
        for path in sorted(root.glob("*/" * depth + "config.json"))
    ]


def _holds_any(folder: Path, files: Collection[Path]) -> bool:
    return any(Path(os.path.realpath(path)) in files for path in folder.glob("*"))


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _has_same_embeddings(folder: Path, model: Any) -> bool | None:
    """Tell whether `folder` has the model's embedding table. Return None if it has no readable tensor of that shape."""
    table = model.get_input_embeddings().weight.detach()
    rows = slice(len(table) // 2, len(table) // 2 + SAMPLED_ROWS)
    samples = []
    for path in folder.glob("*.safetensors"):
        try:
            with safetensors.safe_open(path, "pt") as file:
                tensors = (file.get_slice(name) for name in file.keys())  # noqa: SIM118
                samples += [tensor[rows] for tensor in tensors if tensor.get_shape() == list(table.shape)]
        except (OSError, safetensors.SafetensorError):
            return None
    # The model may have been loaded in a narrower type than the file's.
    types = (torch.float32, torch.bfloat16, torch.float16)
    is_ours = (torch.equal(sample.to(dtype).float(), table[rows]) for sample in samples for dtype in types)
    return any(is_ours) if samples else None
