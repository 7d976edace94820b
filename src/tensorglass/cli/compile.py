"""Compile a model into an engine file, which runs without PyTorch."""

import argparse
import contextlib
import os
import re
import time
import warnings
from pathlib import Path
from typing import Any, get_args

import tensorglass as tg
from tensorglass.api.engine import Engine, core_of
from tensorglass.cli.arrays import gather_inputs
from tensorglass.cli.engines import call_flat, is_onnx
from tensorglass.cli.inspect import summarize
from tensorglass.cli.models import ModelError, ModelSpec, load_exported
from tensorglass.cli.tasks import TASKS, detect_task, open_task
from tensorglass.cli.terminal import Stage, add_json_flag, check_output, positive, progress, show
from tensorglass.cli.text_files import read_text
from tensorglass.errors import FileError, TensorglassWarning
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
    parser.add_argument(
        "--task",
        choices=[*TASKS, "auto"],
        help="save a whole job, from text or sound to its answer (default: the bare model, from tensors to tensors)",
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    output = arguments.output or _default_output(arguments.model)
    check_output(output)
    if os.path.realpath(output) == os.path.realpath(re.sub(r"(?<=\.py):\w+$", "", arguments.model)):
        raise FileError(f"'{output}' is the model itself. Choose another name for the engine.")
    with progress() as stage:
        is_task = arguments.task or arguments.calibration is not None
        engine = _compile_task(arguments, stage) if is_task else _compile(arguments, stage)
        stage(f"Saving {output}")
        engine.save(output)
    (facts, lines) = summarize(EngineFile(output))
    seconds = time.perf_counter() - start
    show(arguments, facts | {"seconds": seconds}, [*lines, f"Compiled in {seconds:.1f} s."])
    return 0


def _default_output(model: str) -> str:
    """Name the engine file after the model."""
    return re.sub(r"\.(onnx|pt2|py:\w+)$", "", Path(os.path.abspath(model)).name, flags=re.IGNORECASE) + ".tg"


def _compile_task(arguments: argparse.Namespace, stage: Stage) -> Any:
    """Compile a Hugging Face model for a whole job, with its tokenizer. A text to calibrate on means generation."""
    name = arguments.model
    if arguments.batch or arguments.length or arguments.example:
        made = "--task makes a model" if arguments.task else "--calibration makes a language model"
        raise ModelError(f"{made}, which takes any batch and needs no example.")
    if arguments.task and (os.path.isfile(name) or ModelSpec(name, None, None).is_function):
        raise ModelError(f"--task is for a Hugging Face name or folder, and '{name}' is neither.")
    task = detect_task(name) if arguments.task == "auto" else arguments.task or "generate"
    options = {"strict": True, "target": arguments.target, "tune": arguments.tune}
    if arguments.calibration is not None:
        if task != "generate":
            raise ModelError(f"--calibration is for the task generate, and not for {task}.")
        options["calibration"] = read_text(arguments.calibration)
    stage(f"{'Compiling' if arguments.calibration is None else 'Calibrating'} {name}")
    return open_task(task, name, arguments.precision, **options)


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
    if not exported and not spec.is_function:
        _warn_if_pooling_is_left_out(name)
        _warn_if_decoder_is_left_out(name)
    stage(f"Compiling {name}")
    return tg.compile(*example, **options)


def _warn_if_pooling_is_left_out(name: str) -> None:
    """Tell the user that the bare encoder of a sentence-transformers model does not give its embeddings."""
    from tensorglass.tasks.embedding.saved_modules import saved_modules

    with contextlib.suppress(FileError):  # The encoder does not need those files.
        if (saved := saved_modules(name)) and saved.kind == "SentenceTransformer":
            message = (
                f"'{name}' is a sentence-transformers model, and this is only its encoder. Its tokenizer and its "
                "pooling are left out, and pooler_output is not the embedding. To get embeddings, add --task embed, "
                "or use tg.Embedder."
            )
            warnings.warn(message, TensorglassWarning, stacklevel=2)


def _warn_if_decoder_is_left_out(name: str) -> None:
    """Tell the user that the bare model of an encoder-decoder is its encoder, if a task would give the whole."""
    import transformers

    if not transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder:
        return
    with contextlib.suppress(FileError, ModelError):  # It is made for no task.
        if (task := detect_task(name)) in ("generate", "transcribe"):
            message = (
                f"'{name}' is an encoder-decoder, and this is only its encoder. To get text, add --task {task}, "
                f"or use tg.{TASKS[task]}."
            )
            warnings.warn(message, TensorglassWarning, stacklevel=2)
