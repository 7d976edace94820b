"""`tg.compile` for an ONNX model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tensorglass.compiler.driver import start_job
from tensorglass.compiler.specializations import OnnxSpecializations
from tensorglass.engine.core import EngineCore, TensorInfo
from tensorglass.errors import OptionError
from tensorglass.frontends.onnx.inputs import input_dtype
from tensorglass.frontends.onnx.model import DeclaredInput, OnnxModel, read_model
from tensorglass.memory.views import is_torch_tensor, view
from tensorglass.options import Options
from tensorglass.program.portable import named_tuple
from tensorglass.program.pytrees import Parameters, PyTree, TreeForm, as_call
from tensorglass.runtime.tensors import NUMPY


def read_onnx_model(
    source: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, options: Options
) -> Callable[[Options], EngineCore]:
    """Read a model once. The result compiles it, and calibration calls that with several choices of precision."""
    if dynamic_shapes is not None:
        raise OptionError("An ONNX model names its own dynamic dimensions, so it takes no dynamic_shapes.")
    if options.allow is not None or options.deny:
        raise OptionError("allow and deny choose what PyTorch runs, and an ONNX model runs nothing in PyTorch.")
    job = start_job(options)
    model = read_model(source)
    args, kwargs = as_call(() if args is None else args, kwargs)

    def build(chosen: Options) -> EngineCore:
        # Compiling takes each weight out of the model once it is packed, and calibration needs them again.
        own = model if options.calibration is None else replace(model, weights=dict(model.weights))
        specializations = OnnxSpecializations(own, replace(job, options=chosen))
        core = core_for(model, specializations, chosen)
        if args or kwargs:
            given = core.parameters.take(args, kwargs)
            examples = [view(x.detach()).numpy() if is_torch_tensor(x) else x for x in given]
            specializations.for_arguments(NUMPY, examples)
        else:
            specializations.guess()
        return core

    return build


def core_for(model: OnnxModel, specializations: OnnxSpecializations, options: Options) -> EngineCore:
    """Make the engine that takes a model's inputs by position or by name."""
    names = tuple(x.name for x in model.inputs)
    parameters = Parameters(dict.fromkeys(names, PyTree(TreeForm.TENSOR)), names)
    declared = tuple(map(_describe, model.inputs))
    return EngineCore(specializations, parameters, _result_of(model), options, declared_inputs=declared)


def _describe(x: DeclaredInput) -> TensorInfo:
    shape = None if x.shape is None else tuple(size if isinstance(size, int) else None for size in x.shape)
    return TensorInfo(x.name, input_dtype(x).label, shape)


def _result_of(model: OnnxModel) -> PyTree:
    """Describe what a call returns: one array, or a named tuple of several."""
    names = model.body.outputs
    tensors = [PyTree(TreeForm.TENSOR, name) for name in names]
    if len(tensors) == 1:
        return tensors[0]
    return PyTree(TreeForm.SEQUENCE, named_tuple("Outputs", names), dict(enumerate(tensors)))
