"""The `tensorglass` command."""

import argparse
import sys
from collections.abc import Sequence

from tensorglass import __version__
from tensorglass.cli import bench
from tensorglass.errors import TensorglassError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tensorglass", description="A glass-box inference compiler and runtime.")
    parser.add_argument("--version", action="version", version=f"tensorglass {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    bench.add_command(commands.add_parser("bench", help="time a model against PyTorch and the installed peers"))
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except TensorglassError as error:
        print(f"tensorglass: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
