"""`engine.save`."""

import os
from collections.abc import Mapping

from tensorglass.engine.core import EngineCore
from tensorglass.engine.files import refuse_fallbacks, write_file
from tensorglass.errors import FileError
from tensorglass.system.files import Path


def save_engine(path: Path, engine: EngineCore, sections: Mapping[str, bytes]) -> None:
    """Save an engine's current instance, with any further `sections`."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is saved to a path, not to a {type(path).__name__}.")
    instance = engine.specializations.current
    program = instance.runner.program
    refuse_fallbacks(program)
    backend = instance.backend.for_saving()
    if backend != instance.backend:
        from tensorglass.compiler.driver import program_for

        # The code that ran here imitated the other machine. The weights' layout follows the tiles, so it suits both.
        program = program_for(instance, backend)
    write_file(path, engine, instance, program, backend, sections)
