"""`engine.save`."""

import os
from collections.abc import Mapping

from tensorglass.backends.interface import Backend
from tensorglass.engine.core import EngineCore
from tensorglass.engine.files import refuse_fallbacks, write_file, write_uncompiled_file
from tensorglass.engine.instance import Instance
from tensorglass.errors import FileError
from tensorglass.program.container import Section
from tensorglass.program.program import Program
from tensorglass.system.files import Path


def save_engine(path: Path, engine: EngineCore, sections: Mapping[str, bytes | Section]) -> None:
    """Save an engine's current instance, with what compiling others takes and any further `sections`."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is saved to a path, not to a {type(path).__name__}.")
    specializations = engine.specializations
    if not specializations.is_compiled:
        write_uncompiled_file(path, engine, specializations.sections_beside(None))
        return
    instance = specializations.current
    program, backend = program_to_save(instance)
    pieces = {name: [data] if isinstance(data, bytes) else data for name, data in sections.items()}
    write_file(path, engine, instance, program, backend, specializations.sections_beside(instance) | pieces)


def program_to_save(instance: Instance) -> tuple[Program, Backend]:
    """Give the program that a file holds for an instance, and the backend that made it."""
    program = instance.program
    refuse_fallbacks(program)
    backend = instance.backend.for_saving()
    if backend != instance.backend:
        from tensorglass.compiler.driver import program_for

        # The code that ran here imitated the other machine. The weights' layout follows the tiles, so it suits both.
        program = program_for(instance, backend)
    return program, backend
