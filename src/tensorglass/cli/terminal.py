"""What the commands share: argument types, progress, and printing."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.status import Status
from rich.table import Table
from rich.text import Text

from tensorglass.compiler.progress import on_each_kernel, on_each_report
from tensorglass.errors import FileError
from tensorglass.tables import printable

# Names the stage that a command has reached.
Stage = Callable[[str], None]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def positive(text: str) -> int:
    """Parse an argument that must be a positive whole number."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def check_output(path: str) -> None:
    """Refuse a place where no file can be written, before the long work whose result is to go there."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise FileError(f"Can't write '{path}': it should be a file in a folder that exists.")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def show(arguments: argparse.Namespace, facts: Any, lines: Sequence[str]) -> None:
    """Print a result: `facts` under `--json`, and otherwise `lines`."""
    print(json.dumps(facts, indent=1) if arguments.json else printable("\n".join(lines)))


def without_controls(text: str) -> str:
    """Spell out the control characters in a model's text, which must not send the terminal commands."""
    return _CONTROL.sub(lambda found: printable(found[0]), text)


class _StatusLine:
    """The line beside the spinner: the current stage, with how many kernels have been generated or with a bar."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._stage = ""
        self._kernels = 0

    def begin(self, stage: str) -> None:
        self._stage = stage
        text = f"{stage} ({self._kernels} kernels generated)" if self._kernels else stage
        self._status.update(Text(printable(text)))

    def count_kernel(self) -> None:
        self._kernels += 1
        self.begin(self._stage)

    def show_bar(self, task: str, done: int, total: int) -> None:
        if done >= total:
            self.begin(self._stage)
            return
        line = Table.grid(padding=(0, 1))
        line.add_row(task, ProgressBar(total, done, width=30), f"{done / total:.0%}")
        self._status.update(line)


@contextlib.contextmanager
def progress() -> Iterator[Stage]:
    """Show a spinner on a terminal, and give a function that names the stage. What models print goes to stderr."""
    console = Console(stderr=True)
    with contextlib.redirect_stdout(sys.stderr):
        if not console.is_terminal:
            yield lambda stage: None
            return
        with console.status("") as status:
            line = _StatusLine(status)
            with on_each_kernel(line.count_kernel), on_each_report(line.show_bar):
                yield line.begin
