"""Finds a model's Transformers tokenizer, and reads from it all that a saved model needs to tokenize alike."""

import json
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from tensorglass.errors import FileError, OptionError, TensorglassWarning
from tensorglass.tables import first_line
from tensorglass.tasks.checkpoints import (
    PretrainedCheckpoint,
    files_behind,
    find_checkpoints,
    has_weights_of,
    is_of_another_model,
)
from tensorglass.tasks.sentencepiece_conversion import converted


def open_tokenizer(given: Any, given_model: Any, model: Any, revision: str | None = None) -> Any:
    """Load the `given` tokenizer, or else the model's own. Return None if there is none: prompts must then be ids.

    `given_model` is what the user passed, and `model` is what `open_model` made of it at `revision`.
    """
    if isinstance(given, transformers.PreTrainedTokenizerBase) or hasattr(given, "backend_tokenizer"):
        return _require_fast(given)
    if given and not isinstance(given, str | os.PathLike):
        raise OptionError(f"tokenizer should be a name, a folder or a Transformers tokenizer, not {given!r}.")
    if given:
        tokenizer = _load(os.fspath(given))
        if tokenizer is None:
            raise FileError(f"'{os.fspath(given)}' has no tokenizer.")
        return tokenizer
    try:
        if not isinstance(given_model, str | os.PathLike):
            return _find_own(model, files_behind(given_model))
        name = os.fspath(given_model)
        is_adapter = model.name_or_path != name
        own = (_load_if_present if is_adapter else _load)(name, revision=revision)
        return _find_own(model, files_behind(model)) if is_adapter and own is None else own
    except (FileError, OptionError) as error:
        _warn(f"{error} Prompts must be token ids, unless you pass tokenizer=.")
        return None


def tokenizer_fields(tokenizer: Any) -> dict[str, Any]:
    """Return the fields of a `Description` that come from the tokenizer."""
    templates = tokenizer.chat_template
    templates = dict(templates) if isinstance(templates, dict) else {"default": templates}
    control_tokens = getattr(tokenizer, "chat_control_tokens", None)
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "chat_template": templates.pop("default", None) or "",
        "named_chat_templates": templates,
        "special_tokens": {name: x for name, x in tokenizer.special_tokens_map.items() if isinstance(x, str)},
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "sanitize_control_tokens": bool(getattr(tokenizer, "sanitize_control_tokens", False)),
        "lists_control_tokens": control_tokens is not None,
        "control_tokens": [str(token) for token in control_tokens or ()],
        "clean_up_spaces": _cleans_up_spaces(tokenizer),
    }


def _cleans_up_spaces(tokenizer: Any) -> bool:
    """Tell whether Transformers cleans up the spaces in what it decodes. For BPE it overrules the setting."""
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    # Releases that lack this attribute clean up for BPE too.
    is_forced = getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True)
    return bool(tokenizer.clean_up_tokenization_spaces and (is_forced or not is_bpe))


def _find_own(model: Any, mapped_files: Collection[Path]) -> Any:
    """Load the tokenizer of the checkpoint that `model` came from, or raise `FileError` if several are as likely."""
    name = model.name_or_path
    if not name:
        return None
    checkpoints = find_checkpoints(model, mapped_files)
    first, *others = [_load_beside(checkpoint, model) for checkpoint in checkpoints] or [_load(name)]
    for checkpoint, other in zip(checkpoints[1:], others, strict=True):
        if _behaviour(first) != _behaviour(other):
            raise FileError(
                f"The model may come from '{checkpoints[0].folder}' or from '{checkpoint.folder}', which have "
                "different tokenizers."
            )
    # A folder shows all its checkpoints, but a repository may have another revision in a cache that is not known.
    is_certain = any(x.revision is None or has_weights_of(x, model, mapped_files) for x in checkpoints)
    if first is not None and not is_certain:
        _warn(
            f"The model matches no checkpoint of '{name}' that could be found on this machine, so the tokenizer of "
            "that name may not be its own. Pass tokenizer= to be sure."
        )
    return first


def _behaviour(tokenizer: Any) -> dict[str, Any] | None:
    """Return all that decides a tokenizer's results here. The truncation and padding of its last call do not."""
    if tokenizer is None:
        return None
    fields = tokenizer_fields(tokenizer)
    return fields | {"tokenizer": json.loads(fields["tokenizer"]) | {"truncation": None, "padding": None}}


def _load_beside(checkpoint: PretrainedCheckpoint, model: Any) -> Any:
    """Load a checkpoint's tokenizer. A subfolder that has none shares its root's, unless that is another model's."""
    name = model.name_or_path
    # Users often give a `cache_dir` for the model alone, and then the tokenizer is in the default cache.
    is_cached_with_it = checkpoint.cache and any(checkpoint.root.rglob("tokenizer*"))
    where = {"revision": checkpoint.revision, "cache_dir": checkpoint.cache if is_cached_with_it else None}
    if not checkpoint.subfolder or is_of_another_model(checkpoint.root, model):
        return _load(name, subfolder=checkpoint.subfolder, **where)
    return _load_if_present(name, subfolder=checkpoint.subfolder, **where) or _load(name, **where)


def _load_if_present(name: str, **where: Any) -> Any:
    """Load a tokenizer from a place that need not have one. Return None if it has no tokenizer's configuration."""
    try:
        is_present = get_tokenizer_config(name, **where)
    except Exception as error:  # The hub's client raises many kinds.
        raise FileError(f"Can't look for the tokenizer of '{name}': {first_line(error)}") from None
    return _load(name, **where) if is_present else None


def _load(name: str, **where: Any) -> Any:
    """Load a fast tokenizer from the hub or a folder, with Transformers' keywords. Return None if there is none."""
    try:
        # Left unset, `trust_remote_code` makes Transformers ask on standard input.
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **where)
    except Exception as error:  # The hub's client and the tokenizers raise many kinds.
        raise FileError(f"Can't load the tokenizer of '{name}': {first_line(error)}") from None
    # From a folder with no tokenizer, Transformers makes one that knows only its special tokens.
    return _require_fast(found) if len(found) > len(found.all_special_ids) else None


def _require_fast(tokenizer: Any) -> Any:
    fast = tokenizer if hasattr(tokenizer, "backend_tokenizer") else converted(tokenizer)
    if fast is None:
        raise OptionError(
            f"The tokenizer {type(tokenizer).__name__} has no fast backend, and only one of the `tokenizers` library "
            "can run without Transformers."
        )
    return fast


def _warn(message: str) -> None:
    warnings.warn(message, TensorglassWarning, stacklevel=2)
