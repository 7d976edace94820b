"""How a request is to be generated, and the checks on it."""

import dataclasses
import difflib
import math
import numbers
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import OptionError


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{name} should be a whole number of at least {least}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 64
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Collection[str] = ()
    stop_tokens: Collection[int] | None = None  # By default, the model's own.
    chat_variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in dataclasses.fields(Settings)]
        for name in given.keys() - known:
            close = "".join(f" Did you mean '{match}'?" for match in difflib.get_close_matches(name, known, 1))
            raise OptionError(f"There is no setting {name!r}.{close} The settings are {', '.join(known)}.")
        stop = given.get("stop")
        if given.get("temperature") is None:
            given = {**given, "temperature": int(bool(given.get("top_k") or given.get("top_p")))}
        return Settings(**{**given, "stop": (stop,) if isinstance(stop, str) else () if stop is None else stop})

    def fingerprint(self) -> int:
        """Of those that a prompt's tokens don't show. A set's order differs between processes."""
        sampling = self.max_new_tokens, float(self.temperature), self.top_k, self.top_p, self.seed
        return zlib.crc32(ascii([sampling, sorted(self.stop), self.stop_tokens and sorted(self.stop_tokens)]).encode())

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 0)
        for name in "top_k", "seed":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        if not (isinstance(self.temperature, numbers.Real) and 0 <= float(self.temperature) < math.inf):
            raise OptionError(f"temperature should be 0 or a positive number, not {self.temperature!r}.")
        if self.top_p is not None and not (isinstance(self.top_p, numbers.Real) and 0 < float(self.top_p) <= 1):
            raise OptionError(f"top_p should be above 0 and at most 1, not {self.top_p!r}.")
        if not isinstance(self.stop, Collection) or not all(isinstance(x, str) and x for x in self.stop):
            raise OptionError(f"stop should be a string or a list of them, and none empty, not {self.stop!r}.")
        ends = () if self.stop_tokens is None else self.stop_tokens
        if not isinstance(ends, Collection) or not all(isinstance(x, numbers.Integral) for x in ends):
            raise OptionError(f"stop_tokens should be a list of token ids, not {self.stop_tokens!r}.")
        if not isinstance(self.chat_variables, Mapping):
            raise OptionError(f"chat_variables should be a dict, not {self.chat_variables!r}.")
