"""Compile a model into an engine file, which runs without PyTorch."""

import argparse
import os
import re
import time
from pathlib import Path
from typing import get_args

import tensorglass as tg
from tensorglass.api.engine import Engine, core_of
from tensorglass.cli.arrays import gather_inputs
from tensorglass.cli.engines import call_flat, is_onnx
from tensorglass.cli.inspect import summarize
from tensorglass.cli.models import ModelError, ModelSpec, load_exported
from tensorglass.cli.terminal import Stage, add_json_flag, positive, progress, show
from tensorglass.errors import FileError
from tensorglass.ir.operators import Precision
from tensorglass.program.engine_file import EngineFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, file.py:function, .pt2 or .onnx")
    parser.add_argument("-o", "--output", metavar="FILE", help="(default: the model's name with .tg, in this folder)")
    parser.add_argument("--batch", type=positive, help="fix a Hugging Face model's batch size (default: any)")
    parser.add_argument("--length", type=positive, help="fix a Hugging Face model's number of tokens (default: any)")
    parser.add_argument(
        "--example", metavar="INPUT", nargs="+", default=[], help="inputs for an ONNX model, as for run"
    )
    parser.add_argument("--target", help="such as cpu:avx2, cpu:avx512+vnni or cpu:neon (default: this machine's best)")
    parser.add_argument("--precision", choices=get_args(Precision), default="float32")
    parser.add_argument("--tune", action="store_true", help="time a few forms of each matmul on this machine")
    parser.add_argument("--calibration", metavar="FILE", help="make a language model in int4, calibrated on this text")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    output = arguments.output or _default_output(arguments.model)
    if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
        raise FileError(f"Can't write '{output}': it should be a file in a folder that exists.")
    if os.path.realpath(output) == os.path.realpath(re.sub(r"(?<=\.py):\w+$", "", arguments.model)):
        raise FileError(f"'{output}' is the model itself. Choose another name for the engine.")
    with progress() as stage:
        engine = _compile(arguments, stage) if arguments.calibration is None else _calibrate(arguments, stage)
        stage(f"Saving {output}")
        engine.save(output)
    (facts, lines) = summarize(EngineFile(output))
    seconds = time.perf_counter() - start
    show(arguments, facts | {"seconds": seconds}, [*lines, f"Compiled in {seconds:.1f} s."])
    return 0


def _default_output(model: str) -> str:
    """Name the engine file after the model."""
    return re.sub(r"\.(onnx|pt2|py:\w+)$", "", Path(os.path.abspath(model)).name, flags=re.IGNORECASE) + ".tg"


def _calibrate(arguments: argparse.Namespace, stage: Stage) -> "tg.LanguageModel":
    """Compile a language model for generation, with int4 weights that are calibrated on the command's text."""
    from tensorglass.cli.language_models import open_language_model, read_text

    if arguments.batch or arguments.length or arguments.example:
        raise ModelError("--calibration makes a language model, which takes any batch and needs no example.")
    text = read_text(arguments.calibration)
    stage(f"Calibrating {arguments.model}")
    options = {"strict": True, "target": arguments.target, "tune": arguments.tune}
    return open_language_model(arguments.model, arguments.precision, calibration=text, **options)


def _compile(arguments: argparse.Namespace, stage: Stage) -> Engine:
    """Load the model that the command names, and compile it so that it can be saved."""
    name = arguments.model
    options = {"strict": True, "target": arguments.target}
    options |= {"precision": arguments.precision, "tune": arguments.tune}
    spec = ModelSpec(name, arguments.batch, arguments.length)
    exported = name.lower().endswith(".pt2")
    if (arguments.batch or arguments.length) and (is_onnx(name) or exported or spec.is_function):
        raise ModelError(f"--batch and --length are for Hugging Face models, and '{name}' decides its own shapes.")
    if arguments.example and not is_onnx(name):
        raise ModelError("--example is for ONNX models. Give others their inputs in a file.py:function.")
    if is_onnx(name):
        stage(f"Compiling {name}")
        engine = tg.compile(name, **options)
        if arguments.example:
            call_flat(engine, gather_inputs(arguments.example, core_of(engine).parameters.paths()))
        return engine
    stage(f"Loading {name}")
    example = (load_exported(name),) if exported else spec.example()
    stage(f"Compiling {name}")
    return tg.compile(*example, **options)
