"""Tensorglass: a glass-box inference compiler and runtime."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tensorglass.errors import (
    CaptureError,
    DivisionByZero,
    FileError,
    IndexOutOfRange,
    InputError,
    NotFinite,
    OptionError,
    OutOfMemory,
    PlanError,
    QueueFull,
    RankFailure,
    StrayAccess,
    TensorglassError,
    TensorglassWarning,
    UnknownKey,
    UnsupportedOperator,
    UnsupportedSystem,
    ViewError,
    WrongResult,
)
from tensorglass.version import RELEASE
from tensorglass.weights.refresh import refresh_weights

if TYPE_CHECKING:
    from tensorglass import memory, onnx  # noqa: F401
    from tensorglass.api.comparing import compare
    from tensorglass.api.compiling import compile
    from tensorglass.api.engine import Engine
    from tensorglass.debug.config import DebugConfig
    from tensorglass.debug.folders import dump_tensors, load_dumps
    from tensorglass.events.requests import request_ids
    from tensorglass.events.tracing import annotate
    from tensorglass.memory.views import View, view
    from tensorglass.profiler.profile import load_profile, merge_profiles, profile
    from tensorglass.tasks.embedding.embedder import Embedder
    from tensorglass.tasks.embedding.reranker import Reranker
    from tensorglass.tasks.generation.model import LanguageModel
    from tensorglass.tasks.speech.transcriber import Transcriber
    from tensorglass.tasks.speech.transcript import Segment, Transcript, Word

__version__ = RELEASE
__all__ = [
    "CaptureError",
    "DebugConfig",
    "DivisionByZero",
    "Embedder",
    "Engine",
    "FileError",
    "IndexOutOfRange",
    "InputError",
    "LanguageModel",
    "NotFinite",
    "OptionError",
    "OutOfMemory",
    "PlanError",
    "QueueFull",
    "RankFailure",
    "Reranker",
    "Segment",
    "StrayAccess",
    "TensorglassError",
    "TensorglassWarning",
    "Transcriber",
    "Transcript",
    "UnknownKey",
    "UnsupportedOperator",
    "UnsupportedSystem",
    "View",
    "ViewError",
    "Word",
    "WrongResult",
    "annotate",
    "compare",
    "compile",
    "dump_tensors",
    "load",
    "load_dumps",
    "load_profile",
    "memory",
    "merge_profiles",
    "profile",
    "refresh_weights",
    "request_ids",
    "view",
]


def load(path: str | os.PathLike[str], trust_code: bool = True, **options: Any) -> Any:
    """Open what `save` wrote, as an `Engine` or as the task that it was. This needs no PyTorch.

    Args:
        trust_code: Running the file's machine code is like loading a shared library. False compiles its graph instead.
        options: As for `compile`: `threads`, `target`, `guard`, `memory_limit`, `check_finite` and `cuda_graphs`.
    """
    from tensorglass.api.loading import load_engine
    from tensorglass.engine.files import open_file

    file = open_file(path)
    for section, task in _TASKS.items():
        if section in file.container.sections:
            return __getattr__(task).load(path, trust_code, **options)
    return load_engine(file, trust_code, options)


# The public class that opens a file which has this section. The first match wins.
_TASKS = {
    "speech": "Transcriber",  # Its file has a language model's section too.
    "language": "LanguageModel",
    "embedder": "Embedder",
    "reranker": "Reranker",
}

# Each name's module is imported when the name is first used.
_MODULES = {
    "Engine": "api.engine",
    "LanguageModel": "tasks.generation.model",
    "Embedder": "tasks.embedding.embedder",
    "Reranker": "tasks.embedding.reranker",
    "Transcriber": "tasks.speech.transcriber",
    "Transcript": "tasks.speech.transcript",
    "Segment": "tasks.speech.transcript",
    "Word": "tasks.speech.transcript",
    "merge_profiles": "profiler.profile",
    "compile": "api.compiling",
    "compare": "api.comparing",
    "DebugConfig": "debug.config",
    "dump_tensors": "debug.folders",
    "load_dumps": "debug.folders",
    "request_ids": "events.requests",
    "annotate": "events.tracing",
    "load_profile": "profiler.profile",
    "profile": "profiler.profile",
    "View": "memory.views",
    "view": "memory.views",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in ("memory", "onnx"):
        return importlib.import_module(f"tensorglass.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'tensorglass' has no attribute '{name}'")
    globals()[name] = found = getattr(importlib.import_module(f"tensorglass.{_MODULES[name]}"), name)
    return found
