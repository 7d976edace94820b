"""Parses and validates a request's generation settings."""

import dataclasses
import difflib
import math
import numbers
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import OptionError

# With a larger one, the power of a long answer's length would overflow.
MAX_LENGTH_PENALTY = 32
_SAMPLING = ("temperature", "top_k", "top_p")
_NONE_MEANS_DEFAULT = (
    "max_new_tokens",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "no_repeat_ngram_size",
    "min_length",
)


class _Default(int):
    """A parameter's default, which can be told from the same number when a caller passes that."""


NEW_TOKENS = _Default(64)


def to_python(value: Any) -> Any:
    """Convert an array or a tensor to Python's lists and numbers, and return anything else unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return an option's value as an int, or raise `OptionError` unless it is an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{name} should be a whole number of at least {least}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Settings:
    """One request's sampling parameters and stop conditions, and the variables for its chat template."""

    max_new_tokens: int = 64
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Collection[str] = ()
    stop_tokens: Collection[int] | None = None  # By default, the model's own.
    chat_variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    skip_special_tokens: bool = True
    speculate: bool = False
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    # These two are only for an encoder-decoder.
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None

    @staticmethod
    def parse(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> "Settings":
        """Make settings from a user's keywords, and from a model's `defaults` for those that are missing or None.

        The temperature defaults to 0, or to 1 with `top_k` or `top_p`.
        """
        known = [field.name for field in dataclasses.fields(Settings)]
        for name in given.keys() - known:
            close = "".join(f" Did you mean '{match}'?" for match in difflib.get_close_matches(name, known, 1))
            raise OptionError(f"There is no setting {name!r}.{close} The settings are {', '.join(known)}.")
        # NumPy's narrow integers would overflow in sums, and its arrays have no truth value.
        values = {name: to_python(value) for name, value in given.items()}
        values = _with_defaults(values, defaults or {})
        for name in "stop", "stop_tokens":
            # These are copied, since the caller may change its list while the request runs.
            if isinstance(values.get(name), Collection) and not isinstance(values[name], str):
                values[name] = [to_python(item) for item in values[name]]
        if values.get("temperature") is None:
            values["temperature"] = 1 if values.get("top_k") or values.get("top_p") else 0
        stop = values.get("stop")
        if stop is None:
            values["stop"] = ()
        elif isinstance(stop, str):
            values["stop"] = (stop,)
        return Settings(**values)

    def fingerprint(self) -> int:
        """Hash the settings that don't show in the prompt's tokens, so that ranks can check that theirs agree."""
        sampling = (self.max_new_tokens, float(self.temperature), self.top_k, self.top_p, self.seed, self.speculate)
        search = (self.num_beams, float(self.length_penalty), self.early_stopping)
        bans = (self.no_repeat_ngram_size, self.min_length)
        # These are sorted, since a set's order differs between processes.
        stop_strings = sorted(self.stop)
        stop_tokens = sorted(self.stop_tokens) if self.stop_tokens else self.stop_tokens
        return zlib.crc32(ascii([sampling, search, bans, stop_strings, stop_tokens]).encode())

    def __post_init__(self) -> None:
        """Raise `OptionError` for any setting of the wrong type or out of range."""
        for name in "max_new_tokens", "no_repeat_ngram_size", "min_length":
            check_count(name, getattr(self, name), 0)
        for name in "top_k", "seed", "decoder_start_token_id", "forced_bos_token_id":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        if not (isinstance(self.temperature, numbers.Real) and 0 <= float(self.temperature) < math.inf):
            raise OptionError(f"temperature should be 0 or a positive number, not {self.temperature!r}.")
        if self.top_p is not None and not (isinstance(self.top_p, numbers.Real) and 0 < float(self.top_p) <= 1):
            raise OptionError(f"top_p should be above 0 and at most 1, not {self.top_p!r}.")
        if not isinstance(self.stop, Collection) or not all(isinstance(x, str) and x for x in self.stop):
            raise OptionError(f"stop should be a string or a list of them, and none empty, not {self.stop!r}.")
        stop_tokens = () if self.stop_tokens is None else self.stop_tokens
        if not isinstance(stop_tokens, Collection) or not all(isinstance(x, numbers.Integral) for x in stop_tokens):
            raise OptionError(f"stop_tokens should be a list of token ids, not {self.stop_tokens!r}.")
        if not isinstance(self.chat_variables, Mapping):
            raise OptionError(f"chat_variables should be a dict, not {self.chat_variables!r}.")
        for name in "skip_special_tokens", "speculate":
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} should be True or False, not {getattr(self, name)!r}.")
        self._check_beams()

    def _check_beams(self) -> None:
        if check_count("num_beams", self.num_beams) > 1 and self.temperature:
            raise OptionError("Beam search does not sample. Leave out num_beams, or temperature, top_k and top_p.")
        penalty = self.length_penalty
        if not (isinstance(penalty, numbers.Real) and abs(float(penalty)) <= MAX_LENGTH_PENALTY):
            limit = MAX_LENGTH_PENALTY
            raise OptionError(f"length_penalty should be a number from {-limit} to {limit}, not {penalty!r}.")
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise OptionError(f"early_stopping should be True, False or 'never', not {self.early_stopping!r}.")


def _with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in a model's defaults. A call that chooses between sampling and beams overrules the model's choice."""
    given = {name: x for name, x in given.items() if not isinstance(x, _Default)}
    values = {name: x for name, x in given.items() if x is not None or name not in _NONE_MEANS_DEFAULT}
    overruled: tuple[str, ...] = ()
    if any(given.get(name) is not None for name in _SAMPLING):
        overruled += ("num_beams",)
    if values.get("num_beams", 1) != 1:
        overruled += _SAMPLING
    for name, default in defaults.items():
        if values.get(name) is None and name not in overruled:
            values[name] = default
    return values
