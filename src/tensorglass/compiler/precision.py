"""Applies the options on precision to a traced graph, and reads back what they came to."""

import difflib
import fnmatch
import warnings

from tensorglass.errors import OptionError, TensorglassWarning
from tensorglass.ir.graph import Graph
from tensorglass.options import Options
from tensorglass.passes.precision import lower_precision, matmul_layers
from tensorglass.passes.winograd import forbid_winograd


def with_precision(graph: Graph, options: Options, is_whole_model: bool = True) -> Graph:
    graph = graph if options.winograd else forbid_winograd(graph)
    if options.precision == "float32":
        return graph
    layers, kept = list(dict.fromkeys(matmul_layers(graph).values())), set[str]()
    for pattern in options.keep_float32:
        matches = [x for x in layers if any(fnmatch.fnmatchcase(x, pattern + end) for end in ("", ".*"))]
        kept.update(found := [pattern] if pattern in layers else matches)
        if found:
            continue
        close = difflib.get_close_matches(pattern, layers, 3, cutoff=0)
        problem = (
            f"keep_float32 names '{pattern}', which has no product with a weight. The nearest that do are {close}."
        )
        if is_whole_model:
            raise OptionError(problem)
        if layers:
            advice = "That is of one graph. After a graph break, paths start from the module that it is in."
            warnings.warn(f"{problem} {advice}", TensorglassWarning, stacklevel=2)
    lowered = lower_precision(graph, options.precision, kept)
    if is_whole_model and not kept and not modules_by_precision(lowered)[0]:
        warnings.warn(
            f"The model has no product that {options.precision} applies to.", TensorglassWarning, stacklevel=2
        )
    return lowered


def modules_by_precision(graph: Graph) -> tuple[list[str], list[str]]:
    """Of the layers that multiply by a weight: the ones in a lower precision, and the ones in float32."""
    live = set(graph.needed_by(graph.results()))
    is_exact = [(name, vars(x.op)["precision"] == "float32") for x, name in matmul_layers(graph).items() if x in live]
    lowered, kept = ([*dict.fromkeys(name for name, own in is_exact if own == exact)] for exact in (False, True))
    return lowered, kept
