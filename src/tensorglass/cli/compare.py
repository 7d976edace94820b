"""Compare two dump folders, or run a model and an ONNX reference, tensor by tensor. The status is 3 if they diverge."""

import argparse
import os
from dataclasses import replace

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.cli.arrays import gather_inputs
from tensorglass.cli.engines import as_keywords, is_onnx, made_up_inputs
from tensorglass.cli.terminal import add_json_flag, progress, show
from tensorglass.debug.comparison import Comparison
from tensorglass.errors import OptionError

DIVERGES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="SUBJECT", help="a dump, or one run, rank or iteration of it; or an engine or a .onnx model"
    )
    parser.add_argument("reference", metavar="REFERENCE", help="the dump or the .onnx model that is taken to be right")
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help="for models, as for run (default: made up)")
    parser.add_argument("--tolerance", type=float, help="for every tensor (default: by its dtype)")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress() as stage:
        stage("Comparing")
        if is_onnx(arguments.reference) and not os.path.isdir(arguments.reference):
            comparison = _compare_models(arguments)
        elif arguments.inputs or (is_onnx(arguments.folder) and not os.path.isdir(arguments.folder)):
            raise OptionError("A model is compared with a .onnx reference, and two dumps take no inputs.")
        else:
            comparison = tg.compare(arguments.folder, arguments.reference, tolerance=arguments.tolerance)
    show(arguments, comparison.as_json(), [comparison.table()])
    return DIVERGES if comparison.first else 0


def _compare_models(arguments: argparse.Namespace) -> Comparison:
    engine = tg.compile(arguments.folder) if is_onnx(arguments.folder) else tg.load(arguments.folder)
    if not isinstance(engine, tg.Engine):
        raise OptionError(f"'{arguments.folder}' is a language model, which has no ONNX reference.")
    names = core_of(engine).parameters.paths()
    inputs = gather_inputs(arguments.inputs, names) if arguments.inputs else made_up_inputs(engine)
    comparison = tg.compare(engine, arguments.reference, (), as_keywords(engine, inputs), arguments.tolerance)
    if arguments.inputs or not inputs:
        return comparison
    caveat = "The inputs were made up, and may lie outside the range that a quantized model was calibrated for."
    return replace(comparison, notes=(*comparison.notes, caveat))
