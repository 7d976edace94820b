"""Applies the options on precision to a traced graph, and reads back what they came to."""

import difflib
import fnmatch

from tensorglass.compiler.options import Options
from tensorglass.errors import OptionError
from tensorglass.ir.graph import Graph
from tensorglass.passes.precision import lower_precision, lowerable


def with_precision(graph: Graph, options: Options, is_whole_model: bool = True) -> Graph:
    if options.precision == "float32":
        return graph
    modules, kept = dict.fromkeys(node.sources[0].module for node in lowerable(graph)), set()
    for pattern in options.keep_float32:
        found = (
            [pattern]
            if pattern in modules
            else [x for x in modules if any(fnmatch.fnmatchcase(x, pattern + end) for end in ("", ".*"))]
        )
        if not found and is_whole_model:
            close = "".join(f" Did you mean '{name}'?" for name in difflib.get_close_matches(pattern, modules, 1))
            raise OptionError(
                f"keep_float32 names '{pattern}', which has no product that {options.precision} applies to.{close}"
            )
        kept.update(found)
    return lower_precision(graph, options.precision, kept)


def modules_by_precision(graph: Graph) -> tuple[list[str], list[str]]:
    """Of those with products that can be lowered: the ones that are, and the ones that were left in float32."""
    live = set(graph.needed_by(graph.results()))
    products = [(x.sources[0].module, getattr(x.op, "precision", "")) for x in lowerable(graph) if x in live]
    lowered, kept = (
        [*dict.fromkeys(name for name, own in products if (own == "float32") == exact)] for exact in (False, True)
    )
    return lowered, kept
