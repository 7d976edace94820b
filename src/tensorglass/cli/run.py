"""Run an engine file or an ONNX model on arrays from files."""

import argparse
import time

from tensorglass.api.engine import core_of
from tensorglass.cli.arrays import check_destination, gather_inputs, write_arrays
from tensorglass.cli.engines import add_engine_arguments, call_flat, describe, format_tensor, open_engine
from tensorglass.cli.terminal import add_json_flag, progress, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="a .npy, .npz or .safetensors file for the outputs")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress() as stage:
        stage(f"Opening {arguments.engine}")
        engine = open_engine(arguments)
        parameters = core_of(engine).parameters
        result = core_of(engine).result
        if arguments.output:
            check_destination(arguments.output, len(result.paths("output")))
        inputs = gather_inputs(arguments.inputs, parameters.paths())
        stage("Running")
        start = time.perf_counter()
        outputs = call_flat(engine, inputs)
        seconds = time.perf_counter() - start
        if arguments.output:
            write_arrays(arguments.output, outputs)
    listed = [describe(name, x.dtype, x.shape) for name, x in outputs.items()]
    written = f"Wrote {arguments.output}." if arguments.output else "Give -o FILE to keep the outputs."
    lines = [*map(format_tensor, listed), f"The call took {1e3 * seconds:.1f} ms. {written}"]
    show(arguments, {"outputs": listed, "seconds": seconds, "file": arguments.output}, lines)
    return 0
