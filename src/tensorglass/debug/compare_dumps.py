"""Compares two dumps, iteration by iteration."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorglass.debug.comparison import Comparison, Difference, Layer, compare_tensors
from tensorglass.debug.folders import MANIFEST, find_iterations, read_iteration
from tensorglass.debug.iteration import Iteration
from tensorglass.debug.subject import ComparisonSubject
from tensorglass.errors import OptionError
from tensorglass.tables import counted

# The iteration folders of one run, by the names of the rank's folder and of their own.
RunFolders = dict[tuple[str, str], Path]


def compare_dumps(ours: Any, theirs: Any, tolerance: float | None) -> Comparison:
    """Compare the matching iterations of two dump folders, and return the first pair that diverges, or the last."""
    pairs = _pair_iterations(_runs_in(ours), _runs_in(theirs))
    if not pairs:
        raise OptionError("The two dumps have no iteration of the same rank and number.")
    for our_path, their_path in pairs:
        comparison = _compare_iterations(read_iteration(our_path), read_iteration(their_path), tolerance)
        if comparison.first:
            break
    which = "the first that diverges" if comparison.first else "the last"
    note = f"Of {counted(len(pairs), 'pair')} of iterations, this is {which}: {our_path} against {their_path}."
    subject = ComparisonSubject(model=_model_of(our_path) or _model_of(their_path))
    return Comparison(comparison.layers, (note, *comparison.notes), _subject=subject)


def _model_of(iteration: Path) -> str:
    """Give the name of the model that an iteration is of. One from `tg.dump_tensors` has none."""
    return str(json.loads((iteration / MANIFEST).read_bytes()).get("model", ""))


def _runs_in(folder: Any) -> list[RunFolders]:
    """Group the iteration folders under `folder` by run, the oldest run first."""
    runs: dict[Path, RunFolders] = defaultdict(dict)
    for path in find_iterations(folder):
        rank_folder = path.parent
        runs[rank_folder.parent][rank_folder.name, path.name] = path
    return list(runs.values())


def _pair_iterations(our_runs: list[RunFolders], their_runs: list[RunFolders]) -> list[tuple[Path, Path]]:
    """Pair the two sides' latest runs, and within those the iterations of the same rank and number."""
    count = min(len(our_runs), len(their_runs))
    pairs = []
    for ours, theirs in zip(our_runs[-count:], their_runs[-count:], strict=True):
        matched = [(ours[key], theirs[key]) for key in ours if key in theirs]
        if not matched and len(ours) == len(theirs):
            # The folders are of two different ranks, say, or two different iterations. Pair them in order.
            matched = list(zip(ours.values(), theirs.values(), strict=True))
        pairs += matched
    return pairs


def _compare_iterations(got: Iteration, expected: Iteration, tolerance: float | None) -> Comparison:
    """Compare two iterations' tensors. If the calls did not raise the same error, add a diverging layer for that."""
    comparison = compare_tensors(got, expected, tolerance)
    if got.error != expected.error:
        note = f"the call raised {got.error or 'nothing'}; the reference's raised {expected.error or 'nothing'}"
        one_sided = (name for name in (*got, *expected) if name not in got or name not in expected)
        name = next(one_sided, "output")
        worst = Difference(math.inf, note=note)
        comparison.layers.append(Layer(name, error=math.inf, own_error=None, tolerance=0, worst=worst))
    return comparison
