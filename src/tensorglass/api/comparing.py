"""`tg.compare`."""

import copy
import functools
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.api.engine import Engine, interface_of, locator_for, variants_of
from tensorglass.backends.cuda.target import CudaTarget
from tensorglass.debug.capture import Capture, Selection
from tensorglass.debug.comparison import Comparison, Difference, Layer, compare_tensors, tolerance_for
from tensorglass.debug.folders import find_iterations, read_iteration
from tensorglass.debug.forcing import Forcing, Origins, steps_of
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array
from tensorglass.debug.reproducer import StepSaver
from tensorglass.errors import InputError, OptionError
from tensorglass.memory.views import view
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import NUMPY
from tensorglass.tables import counted


def compare(
    subject: Any,
    reference: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run an engine and a reference on the same arguments, and report each layer's error. Neither is changed.

    Args:
        subject: An engine. Or the folder of a dump, and then so is `reference`.
        reference: The PyTorch model, or another engine.
        tolerance: For every layer. By default it follows the precision.
    """
    tolerance_for(tolerance, "float32")
    if all(isinstance(x, str | os.PathLike) for x in (subject, reference)):
        return _compare_dumps(subject, reference, tolerance)
    if not isinstance(subject, Engine) or not (callable(reference) or hasattr(reference, "graph_signature")):
        kinds = " and a ".join(type(x).__name__ for x in (subject, reference))
        raise OptionError(f"compare takes an engine and a model, two engines or two dump folders, not a {kinds}.")
    args, kwargs = ((), args) if isinstance(args, Mapping) and not kwargs else (args, kwargs)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    ours = Trial(subject, args, kwargs or {})
    if isinstance(reference, Engine):
        theirs = Trial(reference, args, kwargs or {})
        expected, precision = theirs.record(list(theirs.locator.tensors)), theirs.locator.options.precision
        results = {n: expected[name] for name, n in theirs.locator.output_numbers.items()}
        weights: Mapping[str, Array] = theirs.locator.weights
    else:
        from tensorglass.debug.eager import run_reference, weights_of

        (expected, listed), weights, precision = (
            run_reference(reference, args, kwargs or {}),
            weights_of(reference),
            "float32",
        )
        results = {n: x for n, x in enumerate(listed) if x is not None}
    known = {
        name: x for name, x in expected.items() if name in ours.locator.tensors and name not in ours.locator.inputs
    }
    known |= {name: results[n] for name, n in ours.locator.output_numbers.items() if n in results}
    if not known:
        raise InputError("The engine and the reference have no tensor in common.")
    return _judge(
        ours, known, weights, tolerance, [x for x in (ours.locator.options.precision, precision) if x != "float32"]
    )


class Trial:
    """Runs an engine on copies of the arguments and of its state."""

    def __init__(self, engine: Engine, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = interface_of(engine)[0].take(args, kwargs)
        self._arguments = [
            np.array(view(x.detach().cpu()).numpy()) if hasattr(x, "detach") else copy.copy(x) for x in given
        ]
        self._instance, self._threads = variants_of(engine).for_arguments(NUMPY, self._arguments), engine.threads
        self.locator, self.is_on_gpu = (
            locator_for(engine, self._instance),
            isinstance(self._instance.target, CudaTarget),
        )
        with self._instance.turn.held:
            self._state = self._instance.state_block.copy()

    def run(self, *observers: Observer) -> None:
        instance, state, arguments = self._instance, self._state.copy(), [*map(copy.copy, self._arguments)]
        instance.runner(NUMPY, arguments, instance.weight_address, state.ctypes.data, self._threads, None, observers)

    def record(self, names: Sequence[str]) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        self.run(Capture(Selection(self.locator, names), arrays.__setitem__))
        return {name: arrays[name] for name in names}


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
        if trial.is_on_gpu:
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


def _compare_dumps(ours: Any, theirs: Any, tolerance: float | None) -> Comparison:
    """Pairs the latest runs' iterations by rank and number. The first pair that diverges is the result."""
    runs = [defaultdict[Path, dict[tuple[str, str], Path]](dict) for _ in range(2)]
    for found, folder in zip(runs, (ours, theirs), strict=True):
        for path in find_iterations(folder):
            found[path.parent.parent][path.parent.name, path.name] = path
    count, pairs = min(map(len, runs)), []
    for left, right in zip(*(list(found.values())[-count:] for found in runs), strict=True):
        if not (common := [(left[key], right[key]) for key in left if key in right]) and len(left) == len(right):
            common = list(zip(left.values(), right.values(), strict=True))  # Two ranks, say, or two iterations.
        pairs += common
    if not pairs:
        raise OptionError("The two dumps have no iteration of the same rank and number.")
    for paths in pairs:
        got, expected = map(read_iteration, paths)
        comparison = compare_tensors(got, expected, tolerance)
        if got.error != expected.error:
            how = Difference(
                math.inf,
                note=f"the call raised {got.error or 'nothing'}; the reference's raised {expected.error or 'nothing'}",
            )
            name = next((name for name in (*got, *expected) if name not in got or name not in expected), "output")
            comparison.layers.append(Layer(name, math.inf, None, 0, how))
        if comparison.first:
            break
    which = "the first that diverges" if comparison.first else "the last"
    shown = f"Of {counted(len(pairs), 'pair')} of iterations, this is {which}: {paths[0]} against {paths[1]}."
    return Comparison(comparison.layers, (shown, *comparison.notes))
