"""`engine.save`."""

import os
from collections.abc import Mapping

from tensorglass.engine.core import EngineCore
from tensorglass.engine.files import refuse_fallbacks, write_file, write_uncompiled_file
from tensorglass.errors import FileError
from tensorglass.system.files import Path


def save_engine(path: Path, engine: EngineCore, sections: Mapping[str, bytes]) -> None:
    """Save an engine's current instance, with what compiling others takes and any further `sections`."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is saved to a path, not to a {type(path).__name__}.")
    specializations = engine.specializations
    if not specializations.is_compiled:
        write_uncompiled_file(path, engine, specializations.sections_beside(None))
        return
    instance = specializations.current
    program = instance.program
    refuse_fallbacks(program)
    backend = instance.backend.for_saving()
    if backend != instance.backend:
        from tensorglass.compiler.driver import program_for

        # The code that ran here imitated the other machine. The weights' layout follows the tiles, so it suits both.
        program = program_for(instance, backend)
    further = specializations.sections_beside(instance) | {name: [data] for name, data in sections.items()}
    write_file(path, engine, instance, program, backend, further)
