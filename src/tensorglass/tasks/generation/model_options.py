"""Checks the options that every model with a KV cache takes, beside those of `tg.compile`."""

import os
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.ir.paging import CACHE_DTYPES


def check_revision(revision: Any, model: Any) -> None:
    """Refuse a `revision` that is no name, or whose model is not on the hub."""
    if revision is None:
        return
    if not isinstance(revision, str) or not revision:
        raise OptionError(f"revision should be the name of a branch, a tag or a commit, not {revision!r}.")
    if not isinstance(model, str) or os.path.isdir(model):
        raise OptionError("revision is for a model that is given by its name on the hub, not as a folder or an object.")


def choose_cache_dtype(given: Any, precision: str) -> str:
    """Check the option `cache_dtype`, or give its default: beside quantized weights, float16's error is negligible."""
    if given is None:
        return "float16" if precision in ("int8", "int4") else "float32"
    if not isinstance(given, str) or given not in CACHE_DTYPES:
        raise OptionError(f"cache_dtype should be one of {', '.join(map(repr, CACHE_DTYPES))}, not {given!r}.")
    return given
