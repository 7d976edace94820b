"""`tg.load`. A service's start time is mostly imports, so the compiler is imported only if it has to run."""

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorglass.api.engine import Engine
from tensorglass.compiler.instance import Instance, make_runner
from tensorglass.compiler.options import Options
from tensorglass.errors import FileError, OptionError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.program import abi
from tensorglass.program.engine_file import EngineFile, Facts
from tensorglass.system.files import Path
from tensorglass.system.pages import Pages
from tensorglass.system.platform import architecture
from tensorglass.targets.cpu.isa import can_run, select_target


@tracing.span(Kind.COMPILE, "load an engine")
def load_engine(path: Path, trust_code: bool, given: Mapping[str, Any]) -> Engine:
    options = Options.parse(given)
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is loaded from a path, not from a {type(path).__name__}.")
    if not isinstance(trust_code, bool):
        raise OptionError(f"trust_code should be True or False, not {trust_code!r}.")
    if options.allow is not None or options.deny:
        raise OptionError("allow and deny choose what PyTorch runs, and a loaded engine runs nothing in PyTorch.")
    file = EngineFile(path)
    settled = {"keep_float32", "calibration", "winograd"}.intersection(given)
    if settled or given.get("precision", file.facts.precision) != file.facts.precision:
        raise OptionError(f"An engine keeps the precision that it was compiled with, here {file.facts.precision}.")
    with file.reading("header"):
        options = dataclasses.replace(options, precision=file.facts.precision)  # type: ignore[arg-type]
    reason = why_code_cannot_run(file.facts, options.target) if trust_code else "trust_code is False"
    if reason := "it is to be tuned" if options.tune else reason:
        from tensorglass.api.rebuilding import rebuild

        instance = rebuild(file, reason, options)
    else:
        instance = _with_stored_code(file, options)
    return Engine(instance, file.interface.parameters, file.interface.result, options)


def why_code_cannot_run(facts: Facts, requested: str | None = None) -> str | None:
    if requested not in (None, "cpu") and str(select_target(requested)) != facts.target:
        return f"its code is for {facts.target}, and {requested} was asked for"
    if facts.calling_convention != abi.VERSION:
        return f"release {facts.release} had calling convention {facts.calling_convention}, and this has {abi.VERSION}"
    if (facts.system, facts.architecture) != (sys.platform, architecture()):
        return f"its code is for {facts.system} on {facts.architecture}"
    if not can_run(facts.target):
        return f"its code is for {facts.target}, which this CPU lacks or TENSORGLASS_ISA rules out"
    return None


def _with_stored_code(file: EngineFile, options: Options) -> Instance:
    runner = make_runner(file.facts.model, file.program(), file.interface.signature, None, options)
    # The weights are not read here: the system fetches each page when a kernel first touches it.
    weights = np.frombuffer(file.container.section("weights", verify=False), np.uint8)
    state = Pages(len(saved := file.container.section("state"))).bytes
    state.data[:] = saved
    traced = functools.cache(lambda: file.graph()[0])
    return Instance(file.facts.model, traced, runner, select_target(file.facts.target), options, weights, state)
