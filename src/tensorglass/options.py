"""The options, which are the same for every entry point."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from tensorglass.errors import OptionError
from tensorglass.ir.operators import Precision
from tensorglass.memory.guards import check_guard
from tensorglass.program.abi import MAX_THREADS
from tensorglass.system.cores import available_cores


@dataclass(frozen=True)
class Options:
    """The user's options, checked. docs/usage.md describes each."""

    strict: bool = False
    precision: Precision = "float32"
    target: str | None = None
    threads: int | None = None
    guard: str | None = None
    allow: Collection[Any] | None = None
    deny: Collection[Any] = ()
    # No task's edges depend on the thread count anyway, so this only limits what tuning may try.
    deterministic: bool = False
    memory_limit: int | None = None
    check_finite: bool = False
    tune: bool = False
    winograd: bool = True
    # For an ONNX model's random operators. With None, their numbers don't repeat.
    seed: int | None = None
    # For a lower precision: the modules to leave out, or example calls and an error by which to find them.
    keep_float32: Collection[str] = ()
    calibration: Collection[Any] | None = field(default=None, repr=False, compare=False)
    error_budget: float | None = None
    cuda_graphs: bool = True

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        """Make options from keywords. An unknown name is refused, with the closest known one."""
        known = [option.name for option in dataclasses.fields(Options)]
        for name in given:
            if name not in known:
                close = "".join(f" Did you mean '{match}'?" for match in difflib.get_close_matches(str(name), known, 1))
                raise OptionError(f"There is no option {name!r}.{close} The options are {', '.join(known)}.")
        return Options(**given)

    def wants_watching(self) -> bool:
        """Whether every call has observers, for `check_finite` or for `TENSORGLASS_DUMP`."""
        return self.check_finite or bool(os.environ.get("TENSORGLASS_DUMP"))

    def thread_count(self) -> int:
        """Give `threads`, or by default the cores that this process may use."""
        return self.threads or min(available_cores(), MAX_THREADS)

    def __post_init__(self) -> None:
        for name in ("strict", "deterministic", "check_finite", "tune", "winograd", "cuda_graphs"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} should be True or False, not {getattr(self, name)!r}.")
        self._check_precision()
        check_guard(self.guard)
        limit = self.memory_limit
        if limit is not None and (not isinstance(limit, numbers.Integral) or isinstance(limit, bool) or limit < 0):
            raise OptionError(f"memory_limit should be a whole number of bytes, not {limit!r}.")
        seed = self.seed
        is_whole = isinstance(seed, numbers.Integral) and not isinstance(seed, bool)
        if seed is not None and not (is_whole and 0 <= seed < 2**64):
            raise OptionError(f"seed should be a whole number from 0 to 2**64 - 1, not {seed!r}.")
        object.__setattr__(self, "seed", None if seed is None else int(seed))  # A file can't hold NumPy's integers.
        if not isinstance(self.target, str | None):
            raise OptionError(f"target should be a string such as 'cpu', not {self.target!r}.")
        if self.threads is not None:
            check_threads(self.threads)
        for name, names in (("allow", () if self.allow is None else self.allow), ("deny", self.deny)):
            if isinstance(names, str) or not isinstance(names, Collection):
                raise OptionError(f"{name} should be a list of operators, such as ['aten.gelu'], not {names!r}.")

    def _check_precision(self) -> None:
        """Check the options that lower the precision, and that they go together."""
        if self.precision not in get_args(Precision):
            raise OptionError(f"precision={self.precision!r} is not available. Choose among {get_args(Precision)}.")
        kept = self.keep_float32
        budget = self.error_budget
        if isinstance(kept, str) or not isinstance(kept, Collection) or not all(isinstance(x, str) for x in kept):
            raise OptionError(f"keep_float32 should be a list of module paths or globs, not {kept!r}.")
        if kept and self.precision == "float32":
            raise OptionError("keep_float32 goes with a precision lower than float32.")
        if (self.calibration is None) != (budget is None) or (budget is not None and self.precision == "float32"):
            raise OptionError("calibration and error_budget go together, with a precision lower than float32.")
        if budget is not None and not (isinstance(budget, numbers.Real) and budget >= 0):
            raise OptionError(f"error_budget should be a relative error, such as 0.01, not {budget!r}.")
        if budget is not None and not (isinstance(self.calibration, list | tuple) and self.calibration):
            raise OptionError("calibration should be a list of calls, each a tuple of arguments or a dict of them.")


def check_threads(threads: object) -> int:
    """Give `threads` back if it is a valid thread count."""
    if not isinstance(threads, int) or isinstance(threads, bool) or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads should be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
    return threads
