"""`TENSORGLASS_DEBUG`: 1 prints the steps, 2 adds the graphs, 3 the LLVM IR and 4 the assembly, on standard error."""

import os
import sys
from collections.abc import Collection

from tensorglass.backends.interface import Backend
from tensorglass.errors import OptionError
from tensorglass.ir.graph import Graph
from tensorglass.ir.printer import format_graph
from tensorglass.ir.types import DType
from tensorglass.program.printer import format_steps
from tensorglass.program.program import Program
from tensorglass.schedule.kernels import Kernel

STEPS = 1
GRAPHS = 2
CODE = 3


def level() -> int:
    """Read `TENSORGLASS_DEBUG`."""
    text = os.environ.get("TENSORGLASS_DEBUG", "").strip() or "0"
    if text not in ("0", "1", "2", "3", "4"):
        raise OptionError(f"TENSORGLASS_DEBUG is {text!r}. Set it to a number from 0 to 4, or unset it.")
    return int(text)


def _show(title: str, text: str) -> None:
    print(f"=== {title} ===\n{text}\n", file=sys.stderr)


def show_program(program: Program, traced: Graph) -> None:
    if level() >= STEPS:
        _show(f"{len(program.steps)} steps over {len(program.buffers)} buffers", format_steps(program, traced))


def show_graph(title: str, graph: Graph, before: Graph | None = None) -> None:
    """Print a graph, or that it is unchanged from `before`."""
    if level() >= GRAPHS:
        _show(f"graph {title}", "unchanged" if before and before.nodes == graph.nodes else format_graph(graph))


def show_code(kernel: Kernel, dtypes: tuple[DType, ...], shown: Collection[str], backend: Backend) -> None:
    """Print a kernel and its helpers, but for the symbols already `shown`. Each level from 3 adds a lower language."""
    if level() >= CODE:
        for listing in backend.listings(kernel, dtypes):
            stages = [] if listing.symbol in shown else list(listing.stages.items())
            for language, text in stages[: level() - CODE + 1]:
                _show(f"{language} of {listing.symbol}", text())
