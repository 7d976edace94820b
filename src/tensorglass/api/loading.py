"""`tg.load`. A service's start time is mostly imports, so the compiler is imported only if it has to run."""

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorglass.api.engine import Engine
from tensorglass.backends.cpu.isa import can_run, select_target
from tensorglass.backends.cuda.target import is_cuda
from tensorglass.engine.instance import Instance, make_runner
from tensorglass.errors import FileError, OptionError, UnsupportedSystem
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.events.requests import rank
from tensorglass.options import Options
from tensorglass.program import abi
from tensorglass.program.engine_file import EngineFile, Header
from tensorglass.runtime.host import Host
from tensorglass.system.files import Path
from tensorglass.system.pages import Pages
from tensorglass.system.platform import architecture


def open_file(path: Path) -> EngineFile:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is loaded from a path, not from a {type(path).__name__}.")
    own = path_of_rank(path, rank())
    return EngineFile(own if os.path.exists(own) and not os.path.exists(path) else path)


def path_of_rank(path: Path, number: int) -> str:
    """Where one rank's share of a model goes."""
    stem, suffix = os.path.splitext(path)
    return f"{stem}.rank{number}{suffix}"


@tracing.span(Kind.COMPILE, "load an engine")
def load_engine(
    file: EngineFile, trust_code: bool, given: Mapping[str, Any], groups: Mapping[str, str] | None = None
) -> Engine:
    options, host = Options.parse(given), _library_host(file, groups) if file.header.has_library_steps else None
    if not isinstance(trust_code, bool):
        raise OptionError(f"trust_code should be True or False, not {trust_code!r}.")
    if options.allow is not None or options.deny:
        raise OptionError("allow and deny choose what PyTorch runs, and a loaded engine runs nothing in PyTorch.")
    settled = {"keep_float32", "calibration", "winograd"}.intersection(given)
    if settled or given.get("precision", file.header.precision) != file.header.precision:
        raise OptionError(f"An engine keeps the precision that it was compiled with, here {file.header.precision}.")
    with file.reading("header"):
        options = dataclasses.replace(options, precision=file.header.precision)  # type: ignore[arg-type]
    if is_cuda(file.header.target) and options.target is None:
        options = dataclasses.replace(options, target="cuda")
    reason = why_code_cannot_run(file.header, options.target) if trust_code else "trust_code is False"
    if reason := "it is to be tuned" if options.tune else reason:
        from tensorglass.frontends.engine_file import rebuild

        instance = rebuild(file, reason, options, host)
    else:
        instance = _with_stored_code(file, options, host)
    return Engine(instance, file.interface.parameters, file.interface.result, options)


def why_code_cannot_run(facts: Header, requested: str | None = None) -> str | None:
    if is_cuda(facts.target) or is_cuda(requested):
        return "code for a GPU is kept in Triton's cache, and not in the file"
    if requested not in (None, "cpu") and str(select_target(requested)) != facts.target:
        return f"its code is for {facts.target}, and {requested} was asked for"
    if facts.calling_convention != abi.VERSION:
        return f"release {facts.release} had calling convention {facts.calling_convention}, and this has {abi.VERSION}"
    if (facts.system, facts.architecture) != (sys.platform, architecture()):
        return f"its code is for {facts.system} on {facts.architecture}"
    if not can_run(facts.target):
        return f"its code is for {facts.target}, which this CPU lacks or TENSORGLASS_ISA rules out"
    return None


def _library_host(file: EngineFile, groups: Mapping[str, str] | None) -> Host:
    try:
        from tensorglass.runtime.pytorch.host import TorchHost
    except ModuleNotFoundError:
        raise UnsupportedSystem(f"'{file.container.name}' calls collectives, which need PyTorch.") from None
    return TorchHost(groups)


def _with_stored_code(file: EngineFile, options: Options, host: Host | None) -> Instance:
    target = select_target(file.header.target)
    runner = make_runner(file.header.model, file.program(), file.interface.signature, host, options, target)
    # The weights are not read here: the system fetches each page when a kernel first touches it.
    weights = np.frombuffer(file.container.section("weights", verify=False), np.uint8)
    state = Pages(len(saved := file.container.section("state"))).bytes
    state.data[:] = saved
    traced = functools.cache(lambda: file.graph()[0])
    return Instance(file.header.model, traced, runner, target, options, weights, state)
