"""`tg.compile`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tensorglass.api.engine import Engine
from tensorglass.compiler.calibration import calibrate
from tensorglass.engine.core import EngineCore
from tensorglass.errors import UnsupportedSystem
from tensorglass.options import Options
from tensorglass.system.garbage import importing_for_good, without_full_collections
from tensorglass.system.imports import is_imported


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
) -> Engine:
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
    named = {"strict": strict, "precision": precision, "target": target, "threads": threads, "guard": guard}
    parsed = Options.parse(named | options)
    with without_full_collections():
        build = _frontend_for(model)(model, args, kwargs, dynamic_shapes, parsed)
        if parsed.calibration is None:
            return Engine(build(parsed))
        from tensorglass.debug.error_meter import ComparingMeter

        return Engine(calibrate(build, parsed, ComparingMeter))


@importing_for_good()
def _frontend_for(model: Any) -> Callable[..., Callable[[Options], EngineCore]]:
    """Import the function that reads this kind of model. Its result compiles the model under any options."""
    is_onnx = isinstance(model, str | os.PathLike) or _is_model_proto(model)
    try:
        if is_onnx:
            from tensorglass.api.onnx import read_onnx_model

            return read_onnx_model
        from tensorglass.api.pytorch import read_pytorch_model

        return read_pytorch_model
    except ModuleNotFoundError as error:
        if error.name != ("onnx" if is_onnx else "torch"):
            raise
        need = "an ONNX model needs the package onnx" if is_onnx else "this model needs PyTorch 2.11 or later"
        raise UnsupportedSystem(f"Compiling {need}, and it is not installed.") from None


def _is_model_proto(model: Any) -> bool:
    if not is_imported("onnx"):
        return False
    import onnx

    return isinstance(model, onnx.ModelProto)
