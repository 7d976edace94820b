"""What to keep of each call."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import OptionError

# Dumps that an environment variable turned on may be forgotten, and must not fill the disk.
ENVIRONMENT_MAX_BYTES = 4 << 30


@dataclass(frozen=True)
class DebugConfig:
    """Given to `engine.record` or `engine.dump`, whole or as keywords.

    Args:
        names: Names or globs. They override `inputs` and `outputs`.
        max_iterations: If positive, only that many of the latest iterations are kept, in memory.
        iterations: The calls to keep, counted from 0.
        max_bytes: Tensors past this budget are left out, with a warning.
        statistics: Keep each tensor's statistics, and not its elements.
        raw: A dump also writes each tensor's bare bytes.
    """

    names: Sequence[str] | None = None
    inputs: bool = True
    outputs: bool = True
    max_iterations: int = 0
    iterations: range | None = None
    max_bytes: int | None = None
    statistics: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        if self.names is not None:
            several = isinstance(self.names, Iterable) and not isinstance(self.names, str)
            object.__setattr__(self, "names", tuple(self.names) if several else (self.names,))
            if not all(isinstance(name, str) for name in self.names):
                raise OptionError(f"names should be strings, such as 'encoder.layer.*', not {self.names!r}.")
        for name in ("inputs", "outputs", "statistics", "raw"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} should be True or False, not {getattr(self, name)!r}.")
        for name, count in (("max_iterations", self.max_iterations), ("max_bytes", self.max_bytes or 0)):
            if type(count) is not int or count < 0:
                raise OptionError(f"{name} should be a whole number that is not negative, not {count!r}.")
        if not isinstance(self.iterations, range | None):
            raise OptionError(f"iterations should be a range, such as range(10, 20), not {self.iterations!r}.")


def configure(names: Any, settings: Mapping[str, Any]) -> DebugConfig:
    known = [field.name for field in dataclasses.fields(DebugConfig)]
    for name in settings.keys() - known:
        raise OptionError(f"There is no setting {name!r}. The settings are {', '.join(known)}.")
    return dataclasses.replace(names if isinstance(names, DebugConfig) else DebugConfig(names), **settings)


def config_from_environment() -> DebugConfig:
    def setting(name: str, default: str) -> str:
        return os.environ.get(f"TENSORGLASS_DUMP_{name}", "").strip() or default

    span, budget, mode = (
        setting("ITERATIONS", ":"),
        setting("BYTES", str(ENVIRONMENT_MAX_BYTES)),
        setting("MODE", "npy"),
    )
    first, colon, end = span.partition(":")
    if not all(x.isdecimal() for x in (first, end) if x):
        raise OptionError(f"TENSORGLASS_DUMP_ITERATIONS is {span!r}. Set it to a number, or to a range such as 10:20.")
    if not budget.isdecimal():
        raise OptionError(f"TENSORGLASS_DUMP_BYTES is {budget!r}. Set it to a whole number of bytes.")
    if mode not in ("npy", "raw", "statistics"):
        raise OptionError(f"TENSORGLASS_DUMP_MODE is {mode!r}. Set it to npy, raw or statistics.")
    return DebugConfig(
        [name.strip() for name in setting("NAMES", "*").split(",") if name.strip()],
        iterations=range(int(first or 0), int(end or sys.maxsize) if colon else int(first) + 1),
        max_bytes=int(budget),
        statistics=mode == "statistics",
        raw=mode == "raw",
    )
