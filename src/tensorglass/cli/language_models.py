"""What the commands for language models share: compiling one quietly, and reading a user's text file."""

import argparse
from pathlib import Path
from typing import Any

from tensorglass.cli.tasks import open_task
from tensorglass.errors import FileError
from tensorglass.tasks.generation.model import LanguageModel


def add_calibration_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calibration", metavar="FILE", help="a UTF-8 text by which to round int4 weights better")


def read_text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(f"'{path}' is not UTF-8 text, at byte {error.start:,}. Save it as UTF-8.") from None


def open_language_model(name: str, precision: str = "float32", **options: Any) -> LanguageModel:
    """Compile a model by its name or folder, without Transformers' progress bars and advice."""
    model: LanguageModel = open_task("generate", name, precision, **options)
    return model
