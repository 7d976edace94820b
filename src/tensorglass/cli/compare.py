"""Compare two dump folders tensor by tensor. The status is 3 if they diverge."""

import argparse

import tensorglass as tg
from tensorglass.cli.terminal import add_json_flag, progress, show

DIVERGES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a dump, or one run, rank or iteration of it")
    parser.add_argument("reference", metavar="REFERENCE", help="the dump that is taken to be right")
    parser.add_argument("--tolerance", type=float, help="for every tensor (default: by its dtype)")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress() as stage:
        stage("Comparing")
        comparison = tg.compare(arguments.folder, arguments.reference, tolerance=arguments.tolerance)
    show(arguments, comparison.as_json(), [comparison.table()])
    return DIVERGES if comparison.first else 0
