"""`tg.load`. A service's start time is mostly imports, so the compiler is imported only if it has to run."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorglass.api.engine import Engine
from tensorglass.backends.selection import family_of, why_code_cannot_run
from tensorglass.engine.core import EngineCore
from tensorglass.engine.files import host_for, load_stored_code
from tensorglass.engine.instance import Instance, Specializations
from tensorglass.errors import OptionError, UnsupportedOperator
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.options import Options
from tensorglass.program.engine_file import LANGUAGE, ONNX, EngineFile
from tensorglass.runtime.host import Host
from tensorglass.system.garbage import without_full_collections
from tensorglass.system.pages import needing_memory

logger = logging.getLogger("tensorglass")


@tracing.span(Kind.COMPILE, "load an engine")
def load_engine(
    file: EngineFile, trust_code: bool, given: Mapping[str, Any], groups: Mapping[str, str] | None = None
) -> Engine:
    """Make an engine from a file's code, or from its graph if that code can't or may not be used.

    `given` are the user's options, and `groups` name the process groups of the file's collectives.
    """
    options = _options_for(file, given)
    host = host_for(file, groups)
    if not isinstance(trust_code, bool):
        raise OptionError(f"trust_code should be True or False, not {trust_code!r}.")
    interface = file.interface
    if not file.is_compiled:
        return Engine(
            EngineCore(_with_onnx_graph(file, None, options), interface.parameters, interface.result, options)
        )
    if options.tune:
        reason: str | None = "it is to be tuned"
    elif not trust_code:
        reason = "trust_code is False"
    else:
        reason = why_code_cannot_run(file.header, options.target)

    with needing_memory(f"load '{file.container.name}'"):
        if reason:
            logger.info("Compiling '%s' again from its graph, since %s.", file.container.name, reason)
            instance = _rebuild(file, options, host)
        else:
            instance = load_stored_code(file, options, host)
    specializations = _with_onnx_graph(file, instance, options) if ONNX in file.container.sections else instance
    return Engine(EngineCore(specializations, interface.parameters, interface.result, options))


def _with_onnx_graph(file: EngineFile, instance: Instance | None, options: Options) -> Specializations:
    from tensorglass.api.stored_onnx import StoredSpecializations

    return StoredSpecializations(file, instance, options)


def _options_for(file: EngineFile, given: Mapping[str, Any]) -> Options:
    """Check the user's options against what the file has settled, and add its precision and its kind of target."""
    options = Options.parse(given)
    precision: Any = file.header.precision
    if options.allow is not None or options.deny:
        raise OptionError("allow and deny choose what PyTorch runs, and a loaded engine runs nothing in PyTorch.")
    settled = {"keep_float32", "calibration", "winograd"}.intersection(given)
    if settled or given.get("precision", precision) != precision:
        raise OptionError(f"An engine keeps the precision that it was compiled with, here {precision}.")
    target = family_of(file.header.target).family if options.target is None else options.target
    with file.reading("header"):
        return replace(options, precision=precision, target=target, winograd=file.header.winograd)


@without_full_collections()
def _rebuild(file: EngineFile, options: Options, host: Host | None) -> Instance:
    from tensorglass.compiler.driver import compile_model, start_job
    from tensorglass.frontends.engine_file import import_engine_file

    job = start_job(options, is_language_model=LANGUAGE in file.container.sections)
    with file.reading("graph", passing=(OptionError, UnsupportedOperator)):
        return compile_model(import_engine_file(file, host), job)
