"""Reads which sentence-transformers modules a checkpoint has, without loading any."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import cached_file

from tensorglass.errors import FileError
from tensorglass.tables import first_line


class SavedModules(NamedTuple):
    """The name of the class that saved a checkpoint, and the import path of each of its modules."""

    kind: str
    modules: list[str]


def saved_modules(name: str, revision: str | None = None) -> SavedModules | None:
    """Read the list of modules in a hub repository or a folder. Return None for a plain Transformers checkpoint."""

    def read(file: str) -> Any:
        path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
        return path and json.loads(Path(path).read_text("utf-8"))

    try:
        modules = read("modules.json")
        if modules is None:
            return None
        settings = read("config_sentence_transformers.json") or {}
        return SavedModules(settings.get("model_type", "SentenceTransformer"), [str(x["type"]) for x in modules])
    except Exception as error:  # The hub's client raises many kinds, for a wrong name as for a lost connection.
        raise FileError(f"Can't read the modules of '{name}': {first_line(error)}") from None
