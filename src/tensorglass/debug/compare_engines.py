"""Compares an engine with a PyTorch model or another engine, layer by layer."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorglass.debug.capture import Capture, Selection
from tensorglass.debug.comparison import Comparison, Difference, Layer, tolerance_for
from tensorglass.debug.forcing import Forcing, Origins, steps_of
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array
from tensorglass.debug.reproducer import StepSaver
from tensorglass.debug.trial import Trial
from tensorglass.engine.core import EngineCore
from tensorglass.errors import InputError, OptionError


def compare_engine(
    subject: EngineCore, reference: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], tolerance: float | None
) -> Comparison:
    """Run both on the same arguments, and judge each tensor that they have in common."""
    ours = Trial(subject, args, kwargs)
    precisions = [subject.options.precision]
    weights: Mapping[str, Array]
    if isinstance(reference, EngineCore):
        theirs = Trial(reference, args, kwargs)
        expected = theirs.record(list(theirs.locator.tensors))
        results = {n: expected[name] for name, n in theirs.locator.output_numbers.items()}
        weights = theirs.locator.weights
        precisions.append(reference.options.precision)
    else:
        from tensorglass.debug.eager import run_reference, weights_of  # Two engines are compared without PyTorch.

        expected, listed = run_reference(reference, args, kwargs)
        results = {n: x for n, x in enumerate(listed) if x is not None}
        weights = weights_of(reference)

    locator = ours.locator
    known = {name: x for name, x in expected.items() if name in locator.tensors and name not in locator.inputs}
    known |= {name: results[n] for name, n in locator.output_numbers.items() if n in results}
    if not known:
        raise InputError("The engine and the reference have no tensor in common.")
    return _judge(ours, known, weights, tolerance, [x for x in precisions if x != "float32"])


def _judge(
    trial: Trial, expected: dict[str, Array], weights: Mapping[str, Array], given: float | None, precisions: list[str]
) -> Comparison:
    locator, totals, owns = trial.locator, dict[str, Difference](), dict[str, Difference]()

    def measure(into: dict[str, Difference], name: str, got: Array) -> None:
        into[name] = Difference.between(got, expected[name])

    trial.run(Capture(Selection(locator, list(expected)), functools.partial(measure, totals)))
    fitting = {name: x for name, x in expected.items() if not totals[name].note}
    trial.run(forcing := Forcing(locator, fitting, functools.partial(measure, owns)))
    forced, changed = list(forcing.forced.values()), _changed_weights(locator, weights, list(expected), precisions)
    origins, layers = Origins(locator, forced), []
    for name, value in expected.items():
        own, dtypes = owns.get(name, totals[name]), (value.dtype.name, locator.tensors[name].node.dtype.label)
        tolerance = max(tolerance_for(given, dtype, *precisions) for dtype in dtypes)
        layers.append(
            Layer(
                name,
                totals[name].error,
                own.error,
                tolerance,
                own,
                weights=changed.get(name, {}),
                is_output=name in locator.outputs,
                **origins.of(name),
            )
        )

    def reproduce(folder: Path) -> Path:
        if not trial.instance.backend.emits_object_files:
            raise OptionError(
                "Only a step on the CPU can be written as a script. The report page has a GPU kernel's source."
            )
        wrong = (x for x in layers if x.worst.error > x.tolerance and x.name in forcing.forced and x.kernels)
        if (layer := next(wrong, None)) is None:
            raise OptionError("No kernel's result is past its tolerance, so there is no step to reproduce.")
        saver = StepSaver(steps_of(locator, place := forcing.forced[layer.name], forced))
        trial.run(Forcing(locator, fitting, lambda *_: None), saver)
        return saver.write(folder, layer, place, expected[layer.name])

    unmatched = len(locator.tensors.keys() - locator.inputs.keys() - expected.keys())
    notes = (f"The reference lacks {unmatched} of the engine's tensors, which were not compared.",) * bool(unmatched)
    return Comparison(layers, notes, reproduce)


def _changed_weights(
    locator: TensorLocator, theirs: Mapping[str, Array], layers: list[str], precisions: list[str]
) -> dict[str, dict[str, Difference]]:
    """By the layer that owns them. One input can't show a change in a row or a channel that it does not use."""
    changed: dict[str, dict[str, Difference]] = {}
    for name in (name for name in locator.weights if name in theirs):
        ours, other = locator.weights[name], theirs[name]
        difference = Difference.between(ours, other.astype(ours.dtype))
        is_exact = ours.dtype == other.dtype and not precisions
        if difference.error > (0 if is_exact else tolerance_for(None, other.dtype.name, *precisions)):
            # A parent ends after its children, so a weight of its own may be felt in one of them first.
            owner = max((layer for layer in layers if name.startswith(layer + ".")), key=len, default=layers[-1])
            changed.setdefault(min(owner, _first_user(locator, name, layers), key=layers.index), {})[name] = difference
    return changed


def _first_user(locator: TensorLocator, weight: str, layers: list[str]) -> str:
    reached = {locator.graph.weights[weight].node}
    for node in locator.graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return next((name for name in layers if locator.tensors[name].node in reached), layers[-1])
