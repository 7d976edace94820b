"""Starts a language model from the engine that an earlier command left in the cache, or compiles and leaves one."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorglass.backends.selection import select_backend
from tensorglass.cli.language_models import open_language_model
from tensorglass.compiler import debug
from tensorglass.compiler.cache import digest
from tensorglass.compiler.cache_folder import Key, max_bytes
from tensorglass.compiler.cached_engines import find_engine, store_engine
from tensorglass.compiler.keys import machine_parts
from tensorglass.engine.files import path_of_rank
from tensorglass.errors import FileError, UnsupportedOperator
from tensorglass.events.requests import rank
from tensorglass.options import Options
from tensorglass.tables import first_line, printable
from tensorglass.tasks.generation.model import LanguageModel

# The options that only decide how a compiled model is run. Every other one is part of the key.
_SERVING_OPTIONS = ("cache_bytes", "threads")
# The packages whose code decides what is traced, and how text is tokenized.
_PACKAGES = ("torch", "transformers", "tokenizers", "peft")
_NOT_CACHED = "The engine is not cached, so the next run compiles it again."


def open_through_cache(name: str, options: Mapping[str, Any], trust_code: bool) -> tuple[LanguageModel, Path | None]:
    """Open a model by its name or folder, with `LanguageModel`'s keywords. Also gives its cached engine's path."""
    versions = {package: _version_of(package) for package in _PACKAGES}
    # What `TENSORGLASS_DEBUG` shows is made while compiling.
    if not max_bytes() or debug.level() or not versions["transformers"]:
        return open_language_model(name, **options), None
    from tensorglass.tasks.checkpoint_state import checkpoint_state

    def key_for(files: Any) -> Key:
        return _key(name, files, options, versions)

    revision = options.get("revision")
    is_split = _rank_count(options) > 1
    before = checkpoint_state(name, revision)
    if before and (path := find_engine(key_for(before.files))):
        serving = {option: options[option] for option in _SERVING_OPTIONS if option in options}
        try:
            model = LanguageModel.load(path, trust_code, **serving)
        except FileError as error:  # It is damaged, or another process has just evicted it.
            path.unlink(missing_ok=True)
            if is_split:  # The other ranks have gone on without this one.
                raise
            _say(f"The cached engine is compiled again. {first_line(error)}")
        else:
            _say(f"Starting from the cached engine {path}")
            return model, path

    model = open_language_model(name, **options)
    after = checkpoint_state(name, revision)
    if not (before and after and after.is_unchanged_since(before)):
        _say(f"{_NOT_CACHED} The checkpoint's files have changed meanwhile, or could not be looked up.")
    elif model._description.tokenizer:  # It may be lacking only because its download failed.
        return model, _store(model, key_for(after.files), is_split)
    return model, None


def _store(model: LanguageModel, key: Key, is_split: bool) -> Path | None:
    """Keep a compiled model in the cache and say where, or else say why not."""

    def save(path: Path) -> Path:
        model.save(path)
        return Path(path_of_rank(path, rank())) if is_split else path

    try:
        path = store_engine(key, model.report.weight_bytes, save)
    except (OSError, UnsupportedOperator) as error:
        _say(f"{_NOT_CACHED} {first_line(error)}")
        return None
    _say(f"The next run will start from the cached engine {path}")
    return path


def _key(name: str, files: Any, options: Mapping[str, Any], versions: Mapping[str, str | None]) -> Key:
    settings = {option: value for option, value in options.items() if option not in _SERVING_OPTIONS}
    if settings.get("calibration") is not None:
        settings["calibration"] = digest(settings["calibration"].encode())[:12]
    if _rank_count(options) > 1:
        settings["rank"] = rank()
    return {
        "model": os.path.realpath(name) if os.path.isdir(name) else name,
        "files": digest(json.dumps(files).encode()),
        "options": " ".join(f"{option}={value}" for option, value in sorted(settings.items()) if value is not None),
        "packages": " ".join(f"{package}={version}" for package, version in versions.items()),
        **machine_parts(select_backend(Options(), is_language_model=True)),
    }


def _rank_count(options: Mapping[str, Any]) -> int:
    return int(options.get("tensor_parallel", 1) * options.get("pipeline_parallel", 1))


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
