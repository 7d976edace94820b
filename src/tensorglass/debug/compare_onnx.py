"""Compares an engine with an ONNX model that ONNX Runtime runs, layer by layer.

Tensors are paired by name. A quantized one is compared, as the real values that it stands for, with the reference's
float tensor, and under teacher forcing it is replaced by that tensor's quantized form.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tensorglass.debug.compare_engines import Expectation, compare_layers
from tensorglass.debug.comparison import Comparison
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.onnx_runtime import OnnxReference
from tensorglass.debug.quantized_tensors import Quantization, QuantizedTensor, quantization_of
from tensorglass.debug.rematerialization import Array
from tensorglass.debug.trial import Trial
from tensorglass.engine.core import EngineCore
from tensorglass.errors import InputError
from tensorglass.ir.operators import State
from tensorglass.ir.types import DType
from tensorglass.program.randomness import GENERATOR_STATE


def compare_with_onnx(
    subject: EngineCore,
    reference: OnnxReference,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    tolerance: float | None,
) -> Comparison:
    """Run an engine and an ONNX model on the same arguments, and compare each tensor that they have in common."""
    trial = Trial(subject, args, kwargs)
    locator = trial.locator
    skeleton = subject.specializations.skeleton()
    quantization = quantization_of(skeleton) if skeleton else Quantization({}, [], set())
    quantized = _quantized_tensors(quantization, locator, reference)
    # ONNX Runtime can't give bfloat16 to NumPy.
    wanted = {name for name, alias in locator.tensors.items() if alias.node.dtype is not DType.BF16}
    wanted |= {name for tensor in quantized.values() for name in tensor.counterparts}
    feed = _feed(trial, reference.inputs)
    theirs = feed | reference.run(feed, wanted, subject.threads)

    by_tensor = {
        name: Expectation(name, theirs[name])
        for name in locator.tensors
        if name in theirs and name not in locator.inputs and name not in quantization.unscaled
    }
    for name, position in locator.output_numbers.items():
        if name not in theirs and position < len(reference.outputs) and reference.outputs[position] in theirs:
            by_tensor[name] = Expectation(name, theirs[reference.outputs[position]])
    for name, tensor in quantized.items():
        _expect_quantized(by_tensor, locator, name, tensor, theirs)
    if not by_tensor:
        raise InputError("The engine and the reference have no tensor in common.")
    in_order = {name: by_tensor[name] for name in locator.tensors if name in by_tensor}
    precisions = [x for x in (subject.options.precision, *quantization.precisions) if x != "float32"]
    weights = reference.weights(locator.weights)
    drawn, noisy = _random_tensors(locator, in_order)
    comparison = compare_layers(trial, in_order, weights, tolerance, precisions, bool(precisions or drawn), drawn)
    if not drawn:
        return comparison
    # An output that inherits the noise can be judged only by its own error.
    layers = [replace(layer, is_output=False) if layer.name in noisy else layer for layer in comparison.layers]
    note = (
        f"Not compared, since each runtime draws its own random numbers: {', '.join(map(repr, drawn))}. "
        "Later layers inherit that difference, which their own errors leave out."
    )
    return replace(comparison, layers=layers, notes=(*comparison.notes, note))


def _random_tensors(locator: TensorLocator, names: Collection[str]) -> tuple[list[str], set[str]]:
    """Find the named tensors that first hold random numbers, and all those that depend on any."""
    named = {locator.tensors[name].node for name in names}
    drawing = {x for x in locator.graph.nodes if isinstance(x.op, State) and x.op.name == GENERATOR_STATE}
    noisy = set(drawing)
    for node in locator.graph.nodes:
        if not noisy.isdisjoint(node.inputs):
            noisy.add(node)
        if any(x in drawing and x not in named for x in node.inputs):
            drawing.add(node)
    drawn = [name for name in names if locator.tensors[name].node in drawing]
    return drawn, {name for name in names if locator.tensors[name].node in noisy}


def _quantized_tensors(
    quantization: Quantization, locator: TensorLocator, reference: OnnxReference
) -> dict[str, QuantizedTensor]:
    """Find the engine's quantized tensors. Where saturation stands in for a clamp, the counterpart is its result."""
    kept = {*locator.tensors, *(name for tensor in quantization.tensors.values() for name in tensor.counterparts)}
    absorbed = {name: result for name, result in reference.clamped.items() if result not in kept}
    return {
        name: replace(tensor, counterparts=tuple(absorbed.get(x, x) for x in tensor.counterparts))
        for name, tensor in quantization.tensors.items()
        if name in locator.tensors and locator.tensors[name].node.dtype.is_integer
    }


def _feed(trial: Trial, names: Collection[str]) -> dict[str, Array]:
    """Name the call's arguments for the reference: as the engine names them if that fits, and otherwise in order."""
    ours = (argument.name for argument in trial.instance.runner.signature.arguments if argument.dtype)
    arrays = dict(zip(ours, trial.inputs(), strict=True))
    if set(arrays).issuperset(names):
        return {name: arrays[name] for name in names}
    if len(arrays) != len(names):
        raise InputError(f"The engine takes {', '.join(arrays)}, but the reference takes {', '.join(names)}.")
    return dict(zip(names, arrays.values(), strict=True))


def _expect_quantized(
    by_tensor: dict[str, Expectation],
    locator: TensorLocator,
    name: str,
    tensor: QuantizedTensor,
    theirs: Mapping[str, Array],
) -> None:
    """Add what is expected of the quantized tensor `name`, if the reference has a counterpart."""
    value = next((theirs[x] for x in tensor.counterparts if x in theirs), None)
    if value is None:
        return
    if value.dtype.kind in "iu":
        by_tensor[name] = Expectation(name, tensor.dequantize(value), value, tensor.dequantize)
        return
    # The layer goes by the name that the float model has for it, unless another tensor has taken that.
    layer = name
    unrounded = tensor.unrounded
    is_taken = any(x.layer == unrounded and key != unrounded for key, x in by_tensor.items())
    if unrounded is not None and unrounded in locator.tensors and unrounded not in locator.inputs and not is_taken:
        layer = unrounded
        by_tensor.pop(unrounded, None)
    integers = tensor.quantize(value, locator.tensors[name].node.dtype.numpy)
    by_tensor[name] = Expectation(layer, value, integers, tensor.dequantize)
