"""Checks that a comparison is of the page's engine, and gathers what the page shows of it."""

from typing import Any

from tensorglass.debug.comparison import Comparison, Layer, subject_of, summary_of
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.origins import LayerOrigins
from tensorglass.engine.instance import Instance
from tensorglass.errors import OptionError
from tensorglass.program.program import KernelStep
from tensorglass.tables import counted


def describe_comparison(comparison: Comparison, instance: Instance, locator: TensorLocator) -> dict[str, Any]:
    """Gather a comparison's verdict, its layers and all that qualifies it. Raises if it is of another engine."""
    subject = subject_of(comparison)
    if reason := subject.why_not(instance) or _why_layers_differ(comparison.layers, locator):
        raise OptionError(f"The comparison is not of this engine: {reason}. Compare this engine, or leave it out.")

    warnings = []
    tensors = locator.tensors.keys() - locator.inputs.keys()
    compared = tensors.intersection(layer.name for layer in comparison.layers)
    if compared != tensors:
        warnings.append(f"This covers only {len(compared):,} of the engine's {counted(len(tensors), 'tensor')}.")
    symbols = {step.symbol for step in locator.program.steps if isinstance(step, KernelStep)}
    if rebuilt := [layer for layer in comparison.layers if not symbols.issuperset(layer.kernels)]:
        causes = "target, shape, tuning or release" if subject.model else "model, target, shape, tuning or release"
        warnings.append(
            f"These are not the errors of this engine's code: {counted(len(rebuilt), 'layer')} ran other kernels, "
            f"as for another {causes}."
        )
    notes = list(comparison.notes)
    if not subject.precision:
        notes.append("The comparison does not record its engine's weights, so it may be of an engine with others.")
    first = comparison.first
    return {
        "first": first.name if first else None,
        "summary": summary_of(comparison),
        "warnings": warnings,
        "notes": notes,
        "layers": [_describe_layer(layer) for layer in comparison.layers],
    }


def _describe_layer(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "error": layer.error,
        "own_error": layer.own_error,
        "tolerance": layer.tolerance,
        "diverges": layer.diverges,
    }


def _why_layers_differ(layers: list[Layer], locator: TensorLocator) -> str | None:
    """Say what shows that the layers are not the engine's, or give None. The first release's files say no more."""
    origins = LayerOrigins(locator, forced=())
    for layer in layers:
        is_from_dump = layer.own_error is None
        if layer.name not in locator.tensors:
            # A dump of a call that raised has a layer for that, and a fallback may have hidden a module's output.
            if (is_from_dump and layer.name == "output") or layer.name in locator.graph.names:
                continue
            return f"it has the tensor '{layer.name}', which '{locator.model}' lacks"
        if not is_from_dump and layer.module != (module := origins.module_of(layer.name)):
            return f"its '{layer.name}' comes from '{layer.module}', and the engine's from '{module}'"
        index = layer.worst.index
        if index and len(index) != len(locator.tensors[layer.name].view.shape):
            return f"its '{layer.name}' has another number of dimensions"
    return None
