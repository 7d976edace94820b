"""Reads which sentence-transformers modules a checkpoint has, without loading any."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file

from tensorglass.tasks.pretrained_errors import explaining_failures


class SavedModules(NamedTuple):
    """The name of the class that saved a checkpoint, and the import path of each of its modules."""

    kind: str
    modules: list[str]


def saved_modules(name: str, revision: str | None = None) -> SavedModules | None:
    """Read the list of modules in a hub repository or a folder. Return None for a plain Transformers checkpoint."""

    def read(file: str) -> Any:
        # Offline, a file that is not cached counts as missing, and loading the model then says what it lacks.
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = cached_file(name, file, revision=revision, **lenient)
        return path and json.loads(Path(path).read_text("utf-8"))

    with explaining_failures(name, "a sentence-transformers model"):
        modules = read("modules.json")
        if modules is None:
            return None
        settings = read("config_sentence_transformers.json") or {}
        return SavedModules(settings.get("model_type", "SentenceTransformer"), [str(x["type"]) for x in modules])
