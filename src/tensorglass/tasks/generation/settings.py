"""Parses and validates a request's generation settings."""

import dataclasses
import math
import numbers
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.tasks.arguments import check_count, check_setting_names, to_python

# With a larger one, the power of a long answer's length would overflow.
MAX_LENGTH_PENALTY = 32
# As in OpenAI's interface.
MAX_ALTERNATIVES = 20
# Each of a prompt's answers is a request of its own, and all are made at once.
MAX_ANSWERS = 1024
# Far beyond any use, and small enough that no bias or penalty makes a logit infinite.
MAX_BIAS = 1e30
MAX_PENALTY = 1e6
# The nearest settings to some of Transformers'. By its spelling, `max_length` would be taken for `min_length`.
_OTHER_NAMES = {"max_length": "max_new_tokens", "do_sample": "temperature", "num_return_sequences": "n"}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_CONSTRAINTS = ("json_schema", "regex", "grammar")
# These show in the prompt's tokens, or change nothing that ranks exchange.
_NOT_COMPARED = ("chat_variables", "tools", "skip_special_tokens", "detokenize")
_SWITCHES = ("skip_special_tokens", "speculate", "parallel_tool_calls", "detokenize", "prefix_cache", "continue_text")


class _Default(int):
    """A parameter's default, which can be told from the same number when a caller passes that."""


NEW_TOKENS = _Default(64)


def check_generation_config(value: Any) -> bool:
    """Tell whether the option or setting `generation_config` asks for the model's own defaults."""
    if value is not None and not (isinstance(value, str) and value == "model"):
        raise OptionError(f"generation_config should be 'model' or None, not {value!r:.60}.")
    return value is not None


@dataclass(frozen=True)
class Settings:
    """One request's sampling parameters, constraints and stop conditions, and the variables for its chat template."""

    max_new_tokens: int = NEW_TOKENS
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
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_new_tokens: int | None = None  # It takes the place of `min_length`.
    n: int | None = None
    logprobs: int | None = None  # How many alternatives to list for each token.
    logits_callback: Callable[..., Any] | None = None
    json_schema: Any = None
    regex: str | None = None
    grammar: str | None = None
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    generation_config: str | None = None
    detokenize: bool = False
    prefix_cache: bool = True
    continue_text: bool = False  # Whether the answer is decoded as more of the prompt's text.

    @staticmethod
    def parse(given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> "Settings":
        """Make settings from a user's keywords, and from a model's `defaults` for those that are missing or None.

        The temperature defaults to 0, or to 1 with `top_k`, `top_p` or `min_p`.
        """
        check_setting_names(given, Settings, _OTHER_NAMES)
        # NumPy's narrow integers would overflow in sums, and its arrays have no truth value.
        values = {name: to_python(value) for name, value in given.items()}
        values = _with_defaults(values, defaults or {})
        for name in "stop", "stop_tokens":
            # These are copied, since the caller may change its list while the request runs.
            if isinstance(values.get(name), Collection) and not isinstance(values[name], str):
                values[name] = [to_python(item) for item in values[name]]
        values.setdefault("temperature", 1 if any(values.get(name) for name in _SAMPLING) else 0)
        if isinstance(values.get("stop"), str):
            values["stop"] = (values["stop"],)
        if "logit_bias" in values:
            values["logit_bias"] = _parse_biases(values["logit_bias"])
        if hasattr(values.get("json_schema"), "model_json_schema"):  # A Pydantic model.
            values["json_schema"] = values["json_schema"].model_json_schema()
        return Settings(**values)

    @property
    def constraint_name(self) -> str:
        """The name of the setting that constrains the text, or an empty string."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), "")

    def fingerprint(self) -> int:
        """Hash the settings that don't show in the prompt's tokens, so that ranks can check that theirs agree."""
        values = {name: value for name, value in vars(self).items() if name not in _NOT_COMPARED}
        # Equal values must be spelled alike, and a set's order or a function's address differs between processes.
        values |= {name: int(x) for name, x in values.items() if isinstance(x, float) and x.is_integer()}
        values["stop"] = sorted(self.stop)
        values["stop_tokens"] = None if self.stop_tokens is None else sorted(self.stop_tokens)
        values["logits_callback"] = self.logits_callback is not None
        return zlib.crc32(ascii(values).encode())

    def __post_init__(self) -> None:
        """Raise `OptionError` for any setting of the wrong type or out of range."""
        for name in "max_new_tokens", "no_repeat_ngram_size", "min_length":
            check_count(name, getattr(self, name), 0)
        for name in "top_k", "seed", "min_new_tokens", "decoder_start_token_id", "forced_bos_token_id":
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
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} should be True or False, not {getattr(self, name)!r}.")
        check_generation_config(self.generation_config)
        self._check_processors()
        self._check_output()
        self._check_beams()

    def _check_processors(self) -> None:
        _check_between("repetition_penalty", self.repetition_penalty, 1 / MAX_PENALTY, MAX_PENALTY)
        for name in "presence_penalty", "frequency_penalty":
            _check_between(name, getattr(self, name), -MAX_PENALTY, MAX_PENALTY)
        if self.min_p is not None:
            _check_between("min_p", self.min_p, 0, 1)
        if self.logits_callback is not None and not callable(self.logits_callback):
            raise OptionError(f"logits_callback should be a function, not {self.logits_callback!r:.60}.")

    def _check_output(self) -> None:
        if self.n is not None:
            _check_between("n", check_count("n", self.n), 1, MAX_ANSWERS)
        if self.logprobs is not None:
            _check_between("logprobs", check_count("logprobs", self.logprobs, 0), 0, MAX_ALTERNATIVES)
        for name in "regex", "grammar":
            if not isinstance(getattr(self, name), str | None):
                raise OptionError(f"{name} should be a string, not {getattr(self, name)!r:.60}.")
        constraints = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise OptionError(f"An answer can have one constraint, and not both {' and '.join(constraints[:2])}.")
        if self.tools is None and self.tool_choice not in ("auto", "none"):
            raise OptionError("tool_choice asks for a call, but there are no tools.")

    def _check_beams(self) -> None:
        if check_count("num_beams", self.num_beams) > 1 and self.temperature:
            raise OptionError(
                "Beam search does not sample. Leave out num_beams, or temperature, top_k, top_p and min_p."
            )
        if self.num_beams > 1 and (self.logprobs is not None or (self.n or 1) > 1):
            raise OptionError("Beam search gives one answer, without logprobs. For n or logprobs, pass num_beams=1.")
        penalty = self.length_penalty
        if not (isinstance(penalty, numbers.Real) and abs(float(penalty)) <= MAX_LENGTH_PENALTY):
            limit = MAX_LENGTH_PENALTY
            raise OptionError(f"length_penalty should be a number from {-limit} to {limit}, not {penalty!r}.")
        if not isinstance(self.early_stopping, bool) and self.early_stopping != "never":
            raise OptionError(f"early_stopping should be True, False or 'never', not {self.early_stopping!r}.")


def _check_between(name: str, value: Any, lowest: float, highest: float) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool) or not lowest <= value <= highest:
        raise OptionError(f"{name} should be a number from {lowest:g} to {highest:g}, not {value!r:.60}.")


def _parse_biases(given: Any) -> dict[int, float]:
    """Copy `logit_bias`. Its ids may be strings, as they are in JSON."""
    if not isinstance(given, Mapping):
        raise OptionError(f"logit_bias should be a dict from token ids to numbers, not {given!r:.60}.")
    biases = {}
    for key, value in given.items():
        token = int(key) if isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key) else key
        bias = to_python(value)
        if bias != -math.inf:
            _check_between("A bias in logit_bias", bias, -MAX_BIAS, MAX_BIAS)
        biases[check_count("A token id in logit_bias", token, 0)] = float(bias)
    return dict(sorted(biases.items()))


def _with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in a model's defaults. A call that chooses between sampling and beams overrules the model's choice."""
    values = {name: x for name, x in given.items() if x is not None and not isinstance(x, _Default)}
    overruled: tuple[str, ...] = ()
    if any(name in values for name in _SAMPLING):
        overruled += ("num_beams",)
    if values.get("num_beams", 1) != 1:
        overruled += _SAMPLING
    if "min_length" in values:
        overruled += ("min_new_tokens",)
    return {name: x for name, x in defaults.items() if x is not None and name not in overruled} | values
