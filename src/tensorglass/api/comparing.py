"""`tg.compare`."""

import os
from collections.abc import Mapping
from typing import Any

from tensorglass.api.compiling import compile
from tensorglass.api.engine import Engine, core_of
from tensorglass.debug.compare_dumps import compare_dumps
from tensorglass.debug.compare_engines import compare_engine
from tensorglass.debug.comparison import Comparison, tolerance_for
from tensorglass.debug.onnx_runtime import OnnxReference, source_of
from tensorglass.errors import OptionError
from tensorglass.program.pytrees import as_call


def compare(
    subject: Any,
    reference: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run an engine and a reference on the same arguments, and report each layer's error. Neither is changed.

    Args:
        subject: An engine, or the path of an ONNX model. Or the folder of a dump, and then so is `reference`.
        reference: The PyTorch model, another engine, or an ONNX model, as its path or as an ONNX Runtime session.
        tolerance: For every layer. By default it follows the precision.
    """
    tolerance_for(tolerance, "float32")  # This refuses a bad tolerance before anything runs.
    if _is_path(subject) and _is_path(reference) and not _is_onnx_path(subject):
        return compare_dumps(subject, reference, tolerance)
    source = source_of(reference)
    is_model = source is not None or callable(reference) or hasattr(reference, "graph_signature")
    if not is_model or not (isinstance(subject, Engine) or _is_onnx_path(subject)):
        kinds = " and a ".join(type(x).__name__ for x in (subject, reference))
        raise OptionError(f"compare takes an engine and a model, two engines or two dump folders, not a {kinds}.")
    call = as_call(args, kwargs)
    if source is not None:
        onnx_reference = OnnxReference(source)
        from tensorglass.debug.compare_onnx import compare_with_onnx  # It needs the package onnx.

        return compare_with_onnx(core_of(_as_engine(subject)), onnx_reference, *call, tolerance)
    other = core_of(reference) if isinstance(reference, Engine) else reference
    return compare_engine(core_of(_as_engine(subject)), other, *call, tolerance)


def _is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike)


def _is_onnx_path(x: Any) -> bool:
    return _is_path(x) and os.fspath(x).lower().endswith(".onnx") and not os.path.isdir(x)


def _as_engine(subject: Any) -> Engine:
    return subject if isinstance(subject, Engine) else compile(subject)
