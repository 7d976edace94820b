"""What the commands for language models share: a flag, and compiling one quietly."""

import argparse
from typing import Any

from tensorglass.cli.tasks import open_task
from tensorglass.tasks.generation.model import LanguageModel


def add_calibration_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calibration", metavar="FILE", help="a UTF-8 text by which to round int4 weights better")


def open_language_model(name: str, precision: str = "float32", **options: Any) -> LanguageModel:
    """Compile a model by its name or folder, without Transformers' progress bars and advice."""
    model: LanguageModel = open_task("generate", name, precision, **options)
    return model
