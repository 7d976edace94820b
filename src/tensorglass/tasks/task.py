"""The base class of the public task objects, which gives each its engine's file, report, recordings and dumps."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from tensorglass.api.engine import Engine, core_of
from tensorglass.api.saving import save_engine
from tensorglass.engine.report import Report
from tensorglass.program.container import Section
from tensorglass.system.files import Path

if TYPE_CHECKING:
    from tensorglass.debug.recording import Recording


class Task:
    """A whole job on top of an engine.

    A subclass sets `_engine`, and keeps all else that it needs in the file's `_sections`. `tg.load` knows it by the
    name of one of those, and calls its class method `load(path, trust_code, **options)`.
    """

    _engine: Engine

    def save(self, path: Path) -> None:
        """Write one file that `tg.load` runs without PyTorch. It replaces `path` whole, or not at all."""
        save_engine(path, core_of(self._engine), self._sections())

    def record(self, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """Record tensors from each iteration, as `Engine.record` does from each call."""
        return self._engine.record(self._names_or_default(names, settings), **settings)

    def dump(self, folder: Path, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """Write tensors from each iteration to `folder`, as `Engine.dump` does. The defaults are those of `record`."""
        return self._engine.dump(folder, self._names_or_default(names, settings), **settings)

    def save_report(self, path: Path, profile: Any = None) -> None:
        """Write the engine's report page, with a profile if one is given."""
        self._engine.save_report(path, profile=profile)

    @property
    def report(self) -> Report:
        """The engine's kernels, fallbacks and memory."""
        return self._engine.report

    @property
    def tensor_names(self) -> list[str]:
        """The names that `record` and `dump` take."""
        return self._engine.tensor_names

    def __reduce__(self) -> Any:
        raise TypeError(
            f"A {type(self).__name__} holds machine code and can't be pickled or copied. Use save and tg.load."
        )

    def _sections(self) -> Mapping[str, bytes | Section]:
        """Give the sections that the task adds to its engine's file."""
        raise NotImplementedError

    def _names_or_default(self, names: Any, settings: Mapping[str, Any]) -> Any:
        """Choose the tensors to record. None leaves that to the engine, which keeps its inputs and outputs."""
        return names
