"""Writes docs/operators.md from the tables of lowerings and decompositions. A test keeps the two in step."""

import collections
import pathlib
import sys

import torch

from tensorglass.frontends.pytorch.decompositions import DECOMPOSITIONS
from tensorglass.frontends.pytorch.lowerings import LATE_LOWERINGS, LOWERINGS
from tensorglass.frontends.pytorch.storages import STORAGE_READERS

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "operators.md"
START = "<!-- tools/operator_table.py writes everything below. -->"


def table() -> str:
    kinds = collections.defaultdict(set)
    kinds["The storage under a tensor"] = {name.split(".")[1] for name in STORAGE_READERS}
    kinds["Control flow"] = {"cond", "while_loop"}
    for name, function in (LATE_LOWERINGS | LOWERINGS | DECOMPOSITIONS).items():
        namespace, operator, _ = name.split(".")
        if namespace == "aten" and hasattr(torch.ops.aten, operator):
            summary = sys.modules[getattr(function, "func", function).__module__].__doc__
            kinds[summary.split(".")[0]].add(operator)
    rows = (f"| {kind} | {', '.join(f'`{name}`' for name in sorted(names))} |" for kind, names in sorted(kinds.items()))
    return "\n".join(["| Kind | ATen operators |", "| --- | --- |", *rows])


def page() -> str:
    return f"{PAGE.read_text().split(START)[0]}{START}\n\n{table()}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
