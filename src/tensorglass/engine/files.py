"""Writes an instance to an engine file, and makes one from a file's stored code."""

import functools
import os
import sys
from collections.abc import Mapping

import numpy as np

from tensorglass.backends.interface import Backend
from tensorglass.backends.selection import select_backend
from tensorglass.engine.core import EngineCore
from tensorglass.engine.instance import Instance, make_runner
from tensorglass.engine.sharing import SharingInstance
from tensorglass.errors import FileError, UnsupportedOperator, UnsupportedSystem
from tensorglass.events.requests import rank
from tensorglass.options import Options
from tensorglass.program import abi
from tensorglass.program.container import Section
from tensorglass.program.embedded import EmbeddedContainer, embed_sections
from tensorglass.program.engine_file import (
    HEADER,
    EngineFile,
    Header,
    Interface,
    encode_engine,
    write_engine,
    write_uncompiled_engine,
)
from tensorglass.program.program import HostStep, Program
from tensorglass.program.signature import Argument, Signature
from tensorglass.runtime.host import Host
from tensorglass.system.files import Path
from tensorglass.system.pages import Pages
from tensorglass.system.platform import architecture
from tensorglass.tables import first_lines
from tensorglass.version import RELEASE


def open_file(path: Path) -> EngineFile:
    """Open an engine file. If there is none at `path`, but one for this process's rank, that is opened."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is loaded from a path, not from a {type(path).__name__}.")
    own = path_of_rank(path, rank())
    return EngineFile(own if os.path.exists(own) and not os.path.exists(path) else path)


def path_of_rank(path: Path, number: int) -> str:
    """Name the file for one rank's shard of a model."""
    stem, suffix = os.path.splitext(path)
    return f"{stem}.rank{number}{suffix}"


def host_for(file: EngineFile, groups: Mapping[str, str] | None) -> Host | None:
    """Give what runs the file's collectives, if it has any. `groups` are as `TorchHost` takes them."""
    if not file.header.has_library_steps:
        return None
    try:
        from tensorglass.runtime.pytorch.host import TorchHost
    except ModuleNotFoundError:
        raise UnsupportedSystem(f"'{file.container.name}' calls collectives, which need PyTorch.") from None
    return TorchHost(groups)


def load_stored_code(file: EngineFile, options: Options, host: Host | None) -> Instance:
    """Make an instance from the file's own code, which the caller has found to suit this machine."""
    backend = select_backend(Options(target=file.header.target))
    runner = make_runner(backend, file.header.model, file.program(), file.interface.signature, host, options)
    saved_state = file.container.section("state")
    state = Pages(len(saved_state)).bytes
    state.data[:] = saved_state
    traced = functools.cache(lambda: file.graph()[0])
    # The weights are not read here: the system fetches each page when a kernel first touches it.
    if isinstance(file.container, EmbeddedContainer):
        unplaced = Instance(traced, runner, backend, options, Pages(file.container.weight_bytes).bytes, state)
        with file.reading("weights"):
            return SharingInstance(unplaced, file.container.weight_buffers())
    weights = np.frombuffer(file.container.section("weights", verify=False), np.uint8)
    return Instance(traced, runner, backend, options, weights, state)


def refuse_fallbacks(program: Program) -> None:
    """Raise if the program calls Python functions, which a file can't hold."""
    steps = [step for step in program.steps if isinstance(step, HostStep) and isinstance(step.function, int)]
    fallbacks = [f"{step.sources[0]}: {step.reason}" for step in steps if step.reason]
    lines = fallbacks or [f"{step.sources[0]}: its value is no tensor that kernels can hold" for step in steps]
    if lines:
        raise UnsupportedOperator(f"The engine can't be saved, since it needs PyTorch for:\n{first_lines(lines)}")


def write_file(
    path: Path,
    core: EngineCore,
    instance: Instance,
    program: Program,
    backend: Backend,
    sections: Mapping[str, Section],
) -> None:
    """Write an instance's graph, weights and state, with the `program` that `backend` made of it and any `sections`."""
    graph = instance.traced()
    has_library_steps = any(isinstance(step, HostStep) for step in program.steps)
    header = _header(instance.model, backend, instance.options, len(graph.nodes), has_library_steps)
    interface = Interface(core.parameters, core.result, instance.runner.signature)
    with instance.turn.held:
        state = instance.state_block.tobytes()
    write_engine(path, header, interface, graph, program, instance.weight_block().data, {"state": [state], **sections})


def embedded_sections(
    name: str, core: EngineCore, instance: SharingInstance, program: Program, backend: Backend, host: Instance
) -> dict[str, Section]:
    """Make the sections that hold `instance` in the file of `host`, without the weights that it shares with that."""
    graph = instance.traced()
    header = _header(instance.model, backend, instance.options, len(graph.nodes), has_library_steps=False)
    interface = Interface(core.parameters, core.result, instance.runner.signature)
    sections = encode_engine(interface, graph, program, compresses=False) | {"state": [instance.state_block.tobytes()]}
    return embed_sections(
        name, HEADER.write(header), sections, instance.buffers, instance.weight_bytes, host.weight_block()
    )


def write_uncompiled_file(path: Path, core: EngineCore, sections: Mapping[str, Section]) -> None:
    """Write an engine that has no instance yet. Its `sections` have all that compiling one needs."""
    backend = select_backend(core.options).for_saving()
    header = _header(core.specializations.model, backend, core.options, nodes=0, has_library_steps=False)
    unknown = Signature(tuple(map(Argument, core.parameters.paths())), ((),) * len(core.output_names()))
    write_uncompiled_engine(path, header, Interface(core.parameters, core.result, unknown), sections)


def _header(model: str, backend: Backend, options: Options, nodes: int, has_library_steps: bool) -> Header:
    return Header(
        model=model,
        release=RELEASE,
        target=backend.name,
        system=sys.platform if backend.architecture == architecture() else "linux",
        architecture=backend.architecture,
        calling_convention=abi.VERSION,
        nodes=nodes,
        precision=options.precision,
        has_library_steps=has_library_steps,
        winograd=options.winograd,
    )
