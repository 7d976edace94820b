"""Export an engine file as a C library, which runs with no Python in the process."""

import argparse
import dataclasses
import shlex

from tensorglass.cli.terminal import add_json_flag, progress, show
from tensorglass.engine.files import open_file
from tensorglass.export.folder import export_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", metavar="ENGINE", help="an engine file")
    parser.add_argument("-o", "--output", metavar="FOLDER", required=True, help="it is made if it is missing")
    parser.add_argument("--prefix", default="model", help="starts the names of the files and symbols (default: model)")
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        help="such as cpu:avx2. Repeat it to have the library pick when it starts (default: the engine's own)",
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress() as stage:
        stage(f"Exporting {arguments.engine}")
        summary = export_engine(open_file(arguments.engine), arguments.output, arguments.prefix, arguments.target)
    lines = [
        f"Wrote {arguments.output}, with code for {' and '.join(summary.targets)}.",
        *(f"  {name:<24}{size:>16,} bytes" for name, size in summary.files.items()),
        *summary.advice,
        f"Try it with: make -C {shlex.quote(arguments.output)} example",
    ]
    show(arguments, dataclasses.asdict(summary), lines)
    return 0
