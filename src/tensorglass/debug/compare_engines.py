"""Compares an engine with a PyTorch model or another engine, layer by layer."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tensorglass.debug.capture import Capture, Selection
from tensorglass.debug.comparison import Comparison, Difference, Layer, tolerance_for
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.origins import LayerOrigins, steps_leading_to
from tensorglass.debug.rematerialization import Array
from tensorglass.debug.reproducer import StepSaver
from tensorglass.debug.subject import ComparisonSubject
from tensorglass.debug.teacher_forcing import TeacherForcing, recompute_past_unstored, run_forced
from tensorglass.debug.trial import Trial
from tensorglass.engine.core import EngineCore
from tensorglass.errors import InputError, OptionError
from tensorglass.ir.control import late_symbols_in
from tensorglass.program.program import loops_in

# How many layers a comparison in a lower precision names as adding the most error. More would not fit a line or two.
RANKED_IN_NOTES = 5


class _ReferenceRun(NamedTuple):
    """What the reference computed: its tensors by name and its outputs by position, with the weights that it used."""

    tensors: Mapping[str, Array]
    outputs: Mapping[int, Array]
    weights: Mapping[str, Array]


@dataclass(frozen=True)
class Expectation:
    """What one of the engine's tensors should hold, and the name of the layer that reports on it.

    A quantized tensor has `decode`, which gives the values that its integers stand for, and `encoded`, which is
    `value` as such integers.
    """

    layer: str
    value: Array
    encoded: Array | None = None
    decode: Callable[[Array], Array] | None = None

    @property
    def replacement(self) -> Array:
        """What teacher forcing puts in the tensor's place."""
        return self.value if self.encoded is None else self.encoded


def compare_engine(
    subject: EngineCore, reference: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], tolerance: float | None
) -> Comparison:
    """Run an engine and its reference on the same arguments, and compare each tensor that they have in common."""
    trial = Trial(subject, args, kwargs)
    precisions = [subject.options.precision]
    if isinstance(reference, EngineCore):
        theirs = _run_engine(reference, args, kwargs)
        precisions.append(reference.options.precision)
    else:
        theirs = _run_eagerly(reference, args, kwargs)

    locator = trial.locator
    expected = {name: x for name, x in theirs.tensors.items() if name in locator.tensors and name not in locator.inputs}
    expected |= {name: theirs.outputs[n] for name, n in locator.output_numbers.items() if n in theirs.outputs}
    if not expected:
        raise InputError("The engine and the reference have no tensor in common.")
    lower_precisions: list[str] = [x for x in precisions if x != "float32"]
    expectations = {name: Expectation(name, value) for name, value in expected.items()}
    return compare_layers(trial, expectations, theirs.weights, tolerance, lower_precisions)


def _run_engine(engine: EngineCore, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _ReferenceRun:
    trial = Trial(engine, args, kwargs)
    tensors = trial.record(list(trial.locator.tensors))
    outputs = {n: tensors[name] for name, n in trial.locator.output_numbers.items()}
    return _ReferenceRun(tensors, outputs, trial.locator.weights)


def _run_eagerly(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _ReferenceRun:
    from tensorglass.debug.eager import run_reference, weights_of  # Two engines are compared without PyTorch.

    tensors, results = run_reference(model, args, kwargs)
    outputs = {n: x for n, x in enumerate(results) if x is not None}
    return _ReferenceRun(tensors, outputs, weights_of(model))


def compare_layers(
    trial: Trial,
    expected: dict[str, Expectation],
    reference_weights: Mapping[str, Array],
    tolerance: float | None,
    precisions: list[str],
    isolate: bool = False,
    unjudged: Collection[str] = (),
) -> Comparison:
    """Measure each layer's total error in a plain run, and its own error in a second run under teacher forcing.

    With `isolate`, a layer whose operands that run could not replace is recomputed apart instead. The
    `unjudged` tensors are replaced by the expected ones, but are no layers of the result.
    """
    locator = trial.locator
    total_errors: dict[str, Difference] = {}
    trial.run(Capture(Selection(locator, list(expected)), _measure_into(total_errors, expected)))

    # Between two arrays, a difference has a note only if their shapes differ.
    # One that follows from the data may still be right once the data is the reference's.
    same_shape = {
        name: x.replacement
        for name, x in expected.items()
        if not total_errors[name].note or any(late_symbols_in(locator.tensors[name].view.shape))
    }
    own_errors: dict[str, Difference] = {}
    forcing = run_forced(trial, same_shape, _measure_into(own_errors, expected))
    same_shape = dict(forcing.expected)
    if isolate:
        recompute_past_unstored(trial, same_shape, forcing, forcing.keep)

    changed_weights = _changed_weights(locator, reference_weights, list(expected), precisions)
    origins = LayerOrigins(locator, list(forcing.forced.values()))
    layers = []
    judged = {name: x for name, x in expected.items() if name not in unjudged}
    for name, expectation in judged.items():
        own = own_errors.get(name, total_errors[name])
        dtypes = [expectation.value.dtype.name]
        if expectation.decode is None:
            dtypes.append(locator.tensors[name].node.dtype.label)
        origin = origins.of(name)
        layer = Layer(
            name=expectation.layer,
            error=total_errors[name].error,
            own_error=own.error,
            tolerance=max(tolerance_for(tolerance, dtype, *precisions) for dtype in dtypes),
            worst=own,
            module=origins.module_of(expectation.layer),
            file=origin.file,
            line=origin.line,
            kernels=origin.kernels,
            recomputed=origin.is_rematerialized,
            weights=changed_weights.get(name, {}),
            is_output=name in locator.outputs,
        )
        layers.append(layer)

    notes = []
    compared = {*expected, *(layer.name for layer in layers)}
    unmatched = len(locator.tensors.keys() - locator.inputs.keys() - compared)
    if unmatched:
        notes.append(f"The reference lacks {unmatched} of the engine's tensors, which were not compared.")
    by_tensor = [replace(layer, name=name) for name, layer in zip(judged, layers, strict=True)]
    reproduce = functools.partial(_write_reproducer, trial, by_tensor, same_shape)
    comparison = Comparison(layers, tuple(notes), reproduce, ComparisonSubject.of(trial.instance))
    if precisions and (worst := [x for x in comparison.ranked[:RANKED_IN_NOTES] if x.own_error]):
        listed = ", ".join(f"'{layer.name}' ({layer.own_error:.2g})" for layer in worst)
        comparison = replace(comparison, notes=(*notes, f"The layers that add the most error are {listed}."))
    return comparison


def _measure_into(
    differences: dict[str, Difference], expected: Mapping[str, Expectation]
) -> Callable[[str, Array], None]:
    """Make a callback for a `Capture` that stores in `differences` how far each tensor is from the expected one."""

    def measure(name: str, got: Array) -> None:
        decode = expected[name].decode
        differences[name] = Difference.between(decode(got) if decode else got, expected[name].value)

    return measure


def _write_reproducer(trial: Trial, layers: list[Layer], expected: Mapping[str, Array], folder: Path) -> Path:
    """Write a script that reruns the kernels of the first stored layer that is past its tolerance. Return its path."""
    if not trial.instance.backend.emits_object_files:
        raise OptionError(
            "Only a step on the CPU can be written as a script. The report page has a GPU kernel's source."
        )
    forcing = TeacherForcing(trial.locator, expected, keep=lambda *_: None)
    faulty = (x for x in layers if x.worst.error > x.tolerance and x.name in forcing.forced and x.kernels)
    layer = next(faulty, None)
    if layer is None:
        raise OptionError("No kernel's result is past its tolerance, so there is no step to reproduce.")
    placement = forcing.forced[layer.name]
    steps = steps_leading_to(trial.locator, placement, list(forcing.forced.values()))
    if any(number in loop for loop in loops_in(trial.locator.program.steps) for number in steps):
        raise OptionError(f"A loop computes '{layer.name}', and a script can only run each kernel once.")
    saver = StepSaver(steps)
    trial.run(forcing, saver)
    return saver.write(folder, layer, placement, expected[layer.name])


def _changed_weights(
    locator: TensorLocator, reference_weights: Mapping[str, Array], layers: list[str], precisions: list[str]
) -> dict[str, dict[str, Difference]]:
    """Find the weights that differ from the reference's, grouped by the layer that is blamed for them.

    Weights are compared directly because one input can't show a change in a row or a channel that it does not use.
    """
    changed: dict[str, dict[str, Difference]] = {}
    for name in locator.weights:
        if name not in reference_weights:
            continue
        ours = locator.weights[name]
        theirs = reference_weights[name]
        difference = Difference.between(ours, theirs.astype(ours.dtype))
        must_be_exact = ours.dtype == theirs.dtype and not precisions
        allowed = 0 if must_be_exact else tolerance_for(None, theirs.dtype.name, *precisions)
        if difference.error > allowed:
            changed.setdefault(_layer_to_blame(locator, name, layers), {})[name] = difference
    return changed


def _layer_to_blame(locator: TensorLocator, weight: str, layers: list[str]) -> str:
    """Choose the earlier of the layer that owns a weight and the first layer that depends on it.

    A parent module ends after its children, so a weight of its own may affect one of them first.
    """
    enclosing = (layer for layer in layers if weight.startswith(layer + "."))
    owner = max(enclosing, key=len, default=layers[-1])
    return min(owner, _first_dependent(locator, weight, layers), key=layers.index)


def _first_dependent(locator: TensorLocator, weight: str, layers: list[str]) -> str:
    """Find the first of `layers` whose value depends on a weight, or the last layer if none does."""
    dependents = {locator.graph.weights[weight].node}
    for node in locator.graph.nodes:
        if not dependents.isdisjoint(node.inputs):
            dependents.add(node)
    return next((name for name in layers if locator.tensors[name].node in dependents), layers[-1])
