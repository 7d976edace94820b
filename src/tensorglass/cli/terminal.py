"""What the commands share: argument types, progress, and printing."""

import argparse
import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from tensorglass.tables import printable


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def show(arguments: argparse.Namespace, facts: Any, lines: Sequence[str]) -> None:
    print(json.dumps(facts, indent=1) if arguments.json else printable("\n".join(lines)))


class _Counter(logging.Handler):
    def __init__(self, update: Callable[[str], None]) -> None:
        super().__init__()
        self.update, self.stage, self.kernels = update, "", 0

    def emit(self, record: logging.LogRecord) -> None:
        self.kernels += str(record.msg).startswith("Generated")
        self.begin(self.stage)

    def begin(self, stage: str) -> None:
        self.stage = stage
        self.update(stage + f" ({self.kernels} kernels generated)" * bool(self.kernels))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that names the current stage. What models print goes to standard error meanwhile."""
    logger, console = logging.getLogger("tensorglass"), Console(stderr=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if not console.is_terminal:
            yield lambda stage: None
            return
        status = stack.enter_context(console.status(""))
        counter = _Counter(lambda text: status.update(Text(printable(text))))
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.removeHandler, counter)
        logger.setLevel(logging.DEBUG)
        logger.addHandler(counter)
        logger.propagate = False
        yield counter.begin
