"""Applies the options `precision` and `keep_float32` to a graph."""

import difflib
import fnmatch
import warnings
from collections.abc import Collection

from tensorglass.errors import OptionError, TensorglassWarning
from tensorglass.ir.graph import Graph
from tensorglass.options import Options
from tensorglass.passes.precision import layers_by_precision, lower_precision, matmul_layers


def apply_precision(graph: Graph, options: Options, is_whole_model: bool) -> Graph:
    """Mark each matmul and convolution with the precision, but for those in the layers that `keep_float32` names."""
    layers = list(dict.fromkeys(matmul_layers(graph).values()))
    kept = {layer for pattern in options.keep_float32 for layer in _require_layers(pattern, layers, is_whole_model)}
    lowered = lower_precision(graph, options.precision, kept)
    if is_whole_model and not kept and not layers_by_precision(lowered)[0]:
        message = f"The model has no product that {options.precision} applies to."
        warnings.warn(message, TensorglassWarning, stacklevel=2)
    return lowered


def layers_named(pattern: str, layers: Collection[str]) -> list[str]:
    """Find the layers that a path or a glob names."""
    if pattern in layers:
        return [pattern]
    return [x for x in layers if fnmatch.fnmatchcase(x, pattern) or fnmatch.fnmatchcase(x, f"{pattern}.*")]


def _require_layers(pattern: str, layers: list[str], is_whole_model: bool) -> list[str]:
    """Find the layers that `pattern` names, or raise. In one of several graphs, finding none is only a warning."""
    matches = layers_named(pattern, layers)
    if not matches:
        close = difflib.get_close_matches(pattern, layers, 3, cutoff=0)
        problem = (
            f"keep_float32 names '{pattern}', which has no product with a weight. The nearest that do are {close}."
        )
        if is_whole_model:
            raise OptionError(problem)
        if layers:
            advice = "That is of one graph. After a graph break, paths start from the module that it is in."
            warnings.warn(f"{problem} {advice}", TensorglassWarning, stacklevel=2)
    return matches
