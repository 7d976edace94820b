"""Describe an engine file. None of its code is run."""

import argparse
import dataclasses
from typing import Any

from tensorglass.api.loading import why_code_cannot_run
from tensorglass.cli.engines import describe, format_tensor
from tensorglass.cli.terminal import add_json_flag, progress, show
from tensorglass.compiler.report import format_kernels, kernels_of
from tensorglass.memory.pictures import format_bytes
from tensorglass.program import abi
from tensorglass.program.engine_file import EngineFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", metavar="ENGINE")
    parser.add_argument("--verify", action="store_true", help="check the weights too, which reads the whole file")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    with progress() as stage:
        stage(f"Reading {arguments.engine}")
        facts, lines = summarize(file := EngineFile(arguments.engine))
        kernels = kernels_of(file.program()) if file.facts.calling_convention == abi.VERSION else []
        if arguments.verify:
            file.verify()
    facts |= {"kernels": [*map(dataclasses.asdict, kernels)], "weights_verified": arguments.verify}
    lines += format_kernels(kernels) if kernels else []
    show(arguments, facts, lines + ["Every checksum holds, the weights' too."] * arguments.verify)
    return 0


def summarize(file: EngineFile) -> tuple[dict[str, Any], list[str]]:
    container, header, interface, graph = file.container, file.facts, file.interface, file.graph()[0]
    with file.reading("graph"):
        inputs = [describe(x.name, x.dtype or x.foreign_dtype, x.shape or ()) for x in interface.signature.arguments]
        results = zip(interface.result.paths("output"), graph.outputs, interface.signature.output_orders, strict=True)
        outputs = [
            describe(name, x.dtype, [x.shape[order.index(n)] for n in range(x.rank)]) for name, x, order in results
        ]
        pinned = {x.name: x.pinned for x in interface.signature.arguments if x.pinned is not None}
    sizes, reason = {name: size for name, (_, size, _) in container.sections.items()}, why_code_cannot_run(header)
    facts = {"file": container.name, "bytes": container.size, "format": container.version, **dataclasses.asdict(header)}
    facts |= {"sections": sizes, "inputs": inputs, "outputs": outputs, "pinned": pinned, "compiles_again_since": reason}
    return facts, [
        f"{container.name}: {header.model}, {format_bytes(container.size)}",
        f"  saved by   Tensorglass {header.release}, in format {container.version}",
        f"  code       {header.target} for {header.system} on {header.architecture}",
        f"  here       {f'it compiles again when loaded, since {reason}' if reason else 'its code runs as it is'}",
        f"  weights    {format_bytes(sizes.get('weights', 0))}",
        *(
            f"  input      {format_tensor(x)}" + (f" = {list(pinned[x['name']])}" if x["name"] in pinned else "")
            for x in inputs
        ),
        *(f"  output     {format_tensor(x)}" for x in outputs),
    ]
