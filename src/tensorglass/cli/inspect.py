"""Describe an engine file, none of whose code is run, or the engine that an ONNX model compiles to."""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.api.loading import load_engine
from tensorglass.backends.selection import family_of, why_code_cannot_run
from tensorglass.cli.engines import describe, format_tensor, is_onnx
from tensorglass.cli.terminal import add_json_flag, progress, show
from tensorglass.engine.core import EngineCore
from tensorglass.engine.report import format_kernels, kernels_of
from tensorglass.engine.unlinked import open_unlinked
from tensorglass.errors import OptionError, TensorglassError
from tensorglass.memory.pictures import format_bytes
from tensorglass.program import abi
from tensorglass.program.engine_file import HEADER, EngineFile
from tensorglass.program.onnx_source import ONNX_WEIGHTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", metavar="ENGINE", help="an engine file, or a .onnx model")
    parser.add_argument("--verify", action="store_true", help="check the weights too, which reads the whole file")
    parser.add_argument("--html", nargs="?", const="", metavar="FILE", help="write a page (default: ENGINE with .html)")
    parser.add_argument("--comparison", metavar="FILE", help="for the page: from Comparison.save or compare --json")
    parser.add_argument("--profile", metavar="FILE", help="for the page: a saved profile")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.html is None and (arguments.comparison or arguments.profile):
        raise OptionError("--comparison and --profile go on the page, so add --html.")
    with progress() as stage:
        stage(f"Reading {arguments.engine}")
        file = _compiled_file(arguments.engine) if is_onnx(arguments.engine) else EngineFile(arguments.engine)
        facts, lines = summarize(file)
        has_code = file.is_compiled and file.header.calling_convention == abi.VERSION
        kernels = kernels_of(file.program()) if has_code else []
        if arguments.verify:
            file.verify()
        if arguments.html is not None:
            stage("Writing the page")
            facts["page"] = _write_page(arguments, file)
    facts |= {"kernels": [*map(dataclasses.asdict, kernels)], "weights_verified": arguments.verify}
    if "page" in facts:
        lines.append(f"Wrote {facts['page']}.")
    elif kernels:
        lines += format_kernels(kernels)
    if arguments.verify:
        lines.append("Every checksum holds, the weights' too.")
    show(arguments, facts, lines)
    return 0


def _compiled_file(model: str) -> EngineFile:
    """Compile an ONNX model, and open the file that it would be saved as. That stays mapped once it is removed."""
    engine = tg.compile(model)
    with tempfile.TemporaryDirectory() as folder:
        engine.save(path := Path(folder, "model.tg"))
        file = EngineFile(path)
    file.container.name = f"{model}, compiled"
    return file


def _write_page(arguments: argparse.Namespace, file: EngineFile) -> str:
    """Write the report page, and give its path."""
    from tensorglass.debug.comparison_files import read_comparison
    from tensorglass.debug.page.facts import page_of
    from tensorglass.debug.page.files import check_page_path, write_page
    from tensorglass.profiler.profile import trace_of

    path = arguments.html or str(Path(arguments.engine).with_suffix(".html"))
    if os.path.realpath(path) == os.path.realpath(arguments.engine):
        raise OptionError(f"'{path}' is the engine itself. Choose another name for the page.")
    check_page_path(path)
    comparison = read_comparison(arguments.comparison) if arguments.comparison else None
    trace = trace_of(tg.load_profile(arguments.profile)) if arguments.profile else None
    engine, notes = _engine_to_show(file)
    with file.reading("graph or code", passing=(TensorglassError, MemoryError)):
        page = page_of(engine, comparison, trace, notes)
    write_page(path, page)
    return path


def _engine_to_show(file: EngineFile) -> tuple[EngineCore, list[str]]:
    """Open the program that the file runs on its own target, with notes on where that is from. None of its code runs.

    That is the stored program, unless this release compiles the file again on every machine.
    """
    header = file.header
    reason = why_code_cannot_run(header)
    if not file.is_compiled:
        raise OptionError(f"'{header.model}' is compiled on its first call, so there is no program to show yet.")
    if header.calling_convention != abi.VERSION or not family_of(header.target).emits_object_files:
        note = f"The file compiles again when it is loaded, since {reason}. This page shows the new code."
        return core_of(load_engine(file, False, {"target": header.target})), [note]
    if reason:
        note = f"This is the file's own code. Where this page was written it compiles again, since {reason}."
        return open_unlinked(file), [note]
    return open_unlinked(file), []


def _inputs_and_outputs(file: EngineFile) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    interface = file.interface
    graph = file.graph()[0]
    with file.reading("graph"):
        inputs = [describe(x.name, x.dtype or x.foreign_dtype, x.shape or ()) for x in interface.signature.arguments]
        results = zip(interface.result.paths("output"), graph.outputs, interface.signature.output_orders, strict=True)
        outputs = [
            describe(name, x.dtype, [x.shape[order.index(n)] for n in range(x.rank)]) for name, x, order in results
        ]
    return inputs, outputs


def summarize(file: EngineFile) -> tuple[dict[str, Any], list[str]]:
    """Describe an engine file, as JSON values and as lines for people."""
    container = file.container
    header = file.header
    interface = file.interface
    inputs, outputs = _inputs_and_outputs(file) if file.is_compiled else ([], [])
    pinned = {x.name: x.pinned for x in interface.signature.arguments if x.pinned is not None}
    sizes = {name: size for name, (_, size, _) in container.sections.items()}
    reason = why_code_cannot_run(header) if file.is_compiled else "it waits for its first call"
    weight_bytes = sizes.get("weights", 0) + sizes.get(ONNX_WEIGHTS, 0)
    facts = {"file": container.name, "bytes": container.size, "format": container.version, **HEADER.write(header)}
    facts |= {"sections": sizes, "inputs": inputs, "outputs": outputs, "pinned": pinned, "compiles_again_since": reason}
    return facts, [
        f"{container.name}: {header.model}, {format_bytes(container.size)}",
        f"  saved by   Tensorglass {header.release}, in format {container.version}",
        f"  code       {header.target} for {header.system} on {header.architecture}",
        f"  here       {f'it compiles again when loaded, since {reason}' if reason else 'its code runs as it is'}",
        f"  weights    {format_bytes(weight_bytes)}, with products in {header.precision}",
        *(
            f"  input      {format_tensor(x)}" + (f" = {list(pinned[x['name']])}" if x["name"] in pinned else "")
            for x in inputs
        ),
        *(f"  output     {format_tensor(x)}" for x in outputs),
    ]
