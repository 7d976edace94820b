"""Opens the engine that a command names, and calls it on flat lists of arrays."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensorglass as tg
from tensorglass.api.engine import Engine, core_of
from tensorglass.api.loading import load_engine
from tensorglass.cli.arrays import made_up_array
from tensorglass.cli.terminal import positive
from tensorglass.engine.files import open_file
from tensorglass.ir.sizes import typical


def add_engine_arguments(parser: argparse.ArgumentParser, kinds: str = "an engine file, or a .onnx model") -> None:
    parser.add_argument("engine", metavar="ENGINE", help=kinds)
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help="a .npy, .npz or .safetensors file, or NAME=FILE")
    parser.add_argument("--threads", type=positive, help="(default: the cores available)")
    parser.add_argument(
        "--no-trust-code", action="store_true", help="compile the file's graph, and run none of its code"
    )


def open_engine(arguments: argparse.Namespace, **options: Any) -> Engine:
    """Load an engine file, or compile an ONNX model."""
    if is_onnx(arguments.engine):
        return tg.compile(arguments.engine, threads=arguments.threads, **options)
    return load_engine(
        open_file(arguments.engine), not arguments.no_trust_code, {"threads": arguments.threads, **options}
    )


def is_onnx(name: str) -> bool:
    return Path(name).suffix.lower() == ".onnx"


def as_keywords(engine: Engine, inputs: Sequence[Any]) -> dict[str, Any]:
    """Arrange an engine's flat inputs as the keyword arguments of a call."""
    given = iter(inputs)
    return {name: tree.fill(given) for name, tree in core_of(engine).parameters.trees.items()}


def made_up_inputs(engine: Engine) -> list[Any]:
    """Make up flat inputs in the shapes that an engine was compiled for."""
    arrays: list[Any] = []
    for x in core_of(engine).specializations.current.runner.signature.arguments:
        shape = [*map(typical, x.shape or ())]
        dtype = x.dtype.numpy if x.dtype else np.dtype(x.foreign_dtype)
        if x.pinned is None:
            arrays.append(made_up_array(shape, dtype, seed=len(arrays)))
        else:
            arrays.append(np.array(x.pinned, dtype).reshape(shape))
    return arrays


def call_flat(engine: Engine, inputs: Sequence[Any]) -> dict[str, Any]:
    """Call an engine on its flat inputs, and give its flat outputs by name."""
    return engine.run_named(dict(zip(core_of(engine).parameters.paths(), inputs, strict=True)))


def describe(name: str, dtype: object, shape: Sequence[Any]) -> dict[str, Any]:
    """Give a tensor's name, type and shape as JSON values."""
    return {"name": name, "dtype": str(dtype), "shape": [x if isinstance(x, int) else str(x) for x in shape]}


def format_tensor(tensor: dict[str, Any]) -> str:
    return f"{tensor['name']}: {tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"
