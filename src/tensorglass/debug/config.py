"""The settings of a recording or a dump, and how they are read from arguments or from the environment."""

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
    """Which tensors and calls `engine.record` or `engine.dump` keeps. Pass it whole, or its fields as keywords.

    Args:
        names: Names or globs. They override `inputs` and `outputs`.
        max_iterations: If positive, only that many of the latest iterations are kept, in memory.
        iterations: The calls to keep, counted from 0.
        max_bytes: Tensors past this budget are left out, with a warning.
        statistics: Keep each tensor's statistics, and not its elements.
        raw: A dump also writes each tensor's bare bytes.
        request_id: Keep only the calls that serve this request, and of a batch only its own rows.
    """

    names: Sequence[str] | None = None
    inputs: bool = True
    outputs: bool = True
    max_iterations: int = 0
    iterations: range | None = None
    max_bytes: int | None = None
    statistics: bool = False
    raw: bool = False
    request_id: int | str | None = None

    def __post_init__(self) -> None:
        """Turn `names` into a tuple, and reject any setting of the wrong type."""
        if self.names is not None:
            is_collection = isinstance(self.names, Iterable) and not isinstance(self.names, str)
            object.__setattr__(self, "names", tuple(self.names) if is_collection else (self.names,))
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
        if not isinstance(self.request_id, int | str | None):
            raise OptionError(f"request_id should be a whole number or a string, not {self.request_id!r}.")
        if self.request_id is not None and self.statistics:
            raise OptionError("Statistics are of a whole batch, so they can't be kept for one request_id.")


def configure(names: Any, settings: Mapping[str, Any]) -> DebugConfig:
    """Build a config from the arguments of `record` or `dump`. `names` may be a config, which `settings` override."""
    known = [field.name for field in dataclasses.fields(DebugConfig)]
    if unknown := list(settings.keys() - known):
        raise OptionError(f"There is no setting {unknown[0]!r}. The settings are {', '.join(known)}.")
    config = names if isinstance(names, DebugConfig) else DebugConfig(names)
    return dataclasses.replace(config, **settings)


def config_from_environment() -> DebugConfig:
    """Build the config of a dump from the `TENSORGLASS_DUMP_*` variables."""
    iterations = _parse_iterations(_environment_setting("ITERATIONS", ":"))
    budget = _environment_setting("BYTES", str(ENVIRONMENT_MAX_BYTES))
    if not budget.isdecimal():
        raise OptionError(f"TENSORGLASS_DUMP_BYTES is {budget!r}. Set it to a whole number of bytes.")
    mode = _environment_setting("MODE", "npy")
    if mode not in ("npy", "raw", "statistics"):
        raise OptionError(f"TENSORGLASS_DUMP_MODE is {mode!r}. Set it to npy, raw or statistics.")
    names = _environment_setting("NAMES", "*").split(",")
    return DebugConfig(
        names=[name.strip() for name in names if name.strip()],
        iterations=iterations,
        max_bytes=int(budget),
        statistics=mode == "statistics",
        raw=mode == "raw",
    )


def _environment_setting(name: str, default: str) -> str:
    return os.environ.get(f"TENSORGLASS_DUMP_{name}", "").strip() or default


def _parse_iterations(text: str) -> range:
    """Parse one iteration's number, or a range `first:end` in which either bound may be left out."""
    first, colon, end = text.partition(":")
    if not all(bound.isdecimal() for bound in (first, end) if bound):
        raise OptionError(f"TENSORGLASS_DUMP_ITERATIONS is {text!r}. Set it to a number, or to a range such as 10:20.")
    if not colon:
        return range(int(first), int(first) + 1)
    return range(int(first or 0), int(end or sys.maxsize))
