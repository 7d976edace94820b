"""Compares two dumps, iteration by iteration."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorglass.debug.comparison import Comparison, Difference, Layer, compare_tensors
from tensorglass.debug.folders import find_iterations, read_iteration
from tensorglass.errors import OptionError
from tensorglass.tables import counted


def compare_dumps(ours: Any, theirs: Any, tolerance: float | None) -> Comparison:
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
