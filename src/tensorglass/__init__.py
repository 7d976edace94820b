"""Tensorglass: a glass-box inference compiler and runtime."""

import importlib
import os
import sys
from collections.abc import Mapping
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

if TYPE_CHECKING:
    from tensorglass import memory
    from tensorglass.api.comparing import compare
    from tensorglass.api.engine import Engine
    from tensorglass.debug.config import DebugConfig
    from tensorglass.debug.folders import dump_tensors, load_dumps
    from tensorglass.events.requests import request_ids
    from tensorglass.events.tracing import annotate
    from tensorglass.memory.views import View, view
    from tensorglass.profiler.profile import load_profile, merge_profiles, profile
    from tensorglass.tasks.generation.model import LanguageModel

__version__ = RELEASE
__all__ = [
    "CaptureError",
    "DebugConfig",
    "DivisionByZero",
    "Engine",
    "FileError",
    "IndexOutOfRange",
    "InputError",
    "LanguageModel",
    "NotFinite",
    "OptionError",
    "OutOfMemory",
    "PlanError",
    "RankFailure",
    "StrayAccess",
    "TensorglassError",
    "TensorglassWarning",
    "UnknownKey",
    "UnsupportedOperator",
    "UnsupportedSystem",
    "View",
    "ViewError",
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


def compile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    strict: bool = False,
    precision: str = "float32",
    target: str | None = None,
    threads: int | None = None,
    guard: str | None = None,
    **options: Any,
) -> "Engine":
    """Compile an `nn.Module`, a function or an `ExportedProgram` for calls like `model(*args, **kwargs)`.

    An ONNX model, given as a path or a `ModelProto`, needs no example.

    Args:
        dynamic_shapes: Which dimensions may vary from call to call, as `torch.export.export` takes it.
        strict: Raise `UnsupportedOperator` where PyTorch would have to run an operator.
        target: By default, where the tensors are. "cpu:avx2" or "cuda:sm_90", say, may be another machine's.
        threads: By default, as many as the CPU affinity and the cgroup quota allow.
        guard: "overflow" or "underflow" runs slowly, with a protected page beside each buffer.
        options: `allow` and `deny` list the operators, such as "aten.gelu", that may and may not be native.
            `memory_limit` is the most bytes of arena that a call may take.
            `check_finite` stops a call at the first step that makes NaN or infinity.
    """
    from tensorglass.options import Options

    named = {"strict": strict, "precision": precision, "target": target, "threads": threads, "guard": guard}
    parsed = Options.parse(named | options)
    if isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        frontend = _import_needing("tensorglass.api.onnx", "onnx", "Compiling an ONNX model needs the package onnx")
    else:
        frontend = _import_needing(
            "tensorglass.api.pytorch", "torch", "Compiling this model needs PyTorch 2.11 or later"
        )
    engine: Engine = frontend.compile_model(model, args, kwargs, dynamic_shapes, parsed)
    return engine


def load(path: str | os.PathLike[str], trust_code: bool = True, **options: Any) -> Any:
    """Open what `save` wrote, as an `Engine` or a `LanguageModel`. This needs no PyTorch.

    Args:
        trust_code: Running the file's machine code is like loading a shared library. False compiles its graph instead.
        options: As for `compile`: `threads`, `target`, `guard`, `memory_limit` and `check_finite`.
    """
    from tensorglass.api.loading import load_engine, open_file
    from tensorglass.program.engine_file import LANGUAGE

    if LANGUAGE in (file := open_file(path)).container.sections:
        from tensorglass.tasks.generation.model import LanguageModel

        return LanguageModel.load(path, trust_code, **options)
    return load_engine(file, trust_code, options)


def refresh_weights() -> None:
    """Make every `torch.compile`d model read its weights again on its next call.

    Only a write that moves no version counter and changes a small part of a weight needs this.
    """
    if (following := sys.modules.get("tensorglass.weights.live")) is not None:
        following.refresh_weights()


def _import_needing(module: str, package: str, need: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UnsupportedSystem(f"{need}, and it is not installed.") from None


# Each name's module is imported when the name is first used.
_HOMES = {
    "Engine": "api.engine",
    "LanguageModel": "tasks.generation.model",
    "merge_profiles": "profiler.profile",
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


def __getattr__(name: str) -> Any:
    if name in ("memory", "onnx"):
        return importlib.import_module(f"tensorglass.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorglass' has no attribute '{name}'")
    globals()[name] = found = getattr(importlib.import_module(f"tensorglass.{_HOMES[name]}"), name)
    return found
