"""Tensorglass: a glass-box inference compiler and runtime."""

import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorglass.errors import (
    CaptureError,
    DivisionByZero,
    IndexOutOfRange,
    InputError,
    OptionError,
    OutOfMemory,
    PlanError,
    StrayAccess,
    TensorglassError,
    TensorglassWarning,
    UnknownKey,
    UnsupportedOperator,
    UnsupportedSystem,
    ViewError,
)

if TYPE_CHECKING:
    from tensorglass import memory
    from tensorglass.api.engine import Engine
    from tensorglass.memory.views import View, view

__version__ = "0.1.0"
__all__ = [
    "CaptureError",
    "DivisionByZero",
    "Engine",
    "IndexOutOfRange",
    "InputError",
    "OptionError",
    "OutOfMemory",
    "PlanError",
    "StrayAccess",
    "TensorglassError",
    "TensorglassWarning",
    "UnknownKey",
    "UnsupportedOperator",
    "UnsupportedSystem",
    "View",
    "ViewError",
    "compile",
    "memory",
    "refresh_weights",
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

    Args:
        dynamic_shapes: Which dimensions may vary from call to call, as `torch.export.export` takes it.
        strict: Raise `UnsupportedOperator` where PyTorch would have to run an operator.
        target: "cpu", or one vector set of this machine, such as "cpu:avx2".
        threads: By default, as many as the CPU affinity and the cgroup quota allow.
        guard: "overflow" or "underflow" runs slowly, with a protected page beside each buffer.
        options: `allow` and `deny` list the operators, such as "aten.gelu", that may and may not be native.
            `memory_limit` is the most bytes of arena that a call may take.
    """
    from tensorglass.compiler.options import Options

    named = {"strict": strict, "precision": precision, "target": target, "threads": threads, "guard": guard}
    parsed = Options.parse(named | options)
    engine: Engine = _engine_module().compile_model(model, args, kwargs, dynamic_shapes, parsed)
    return engine


def refresh_weights() -> None:
    """Make every `torch.compile`d model read its weights again on its next call.

    Only a write that moves no version counter and changes a small part of a weight needs this.
    """
    if (following := sys.modules.get("tensorglass.api.live_weights")) is not None:
        following.refresh_weights()


def _engine_module() -> Any:
    """Imported on first use, since it brings in LLVM and PyTorch."""
    try:
        from tensorglass.api import engine
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UnsupportedSystem("Compiling a model needs PyTorch 2.11 or later, and it is not installed.") from None
    return engine


def __getattr__(name: str) -> Any:
    if name == "Engine":
        return _engine_module().Engine
    if name == "memory":
        return importlib.import_module("tensorglass.memory")
    if name in ("View", "view"):
        return getattr(importlib.import_module("tensorglass.memory.views"), name)
    raise AttributeError(f"module 'tensorglass' has no attribute '{name}'")
