"""Parses and validates the settings of one transcription."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.tasks.arguments import check_count, check_setting_names, to_python
from tensorglass.tasks.speech.description import SpeechDescription
from tensorglass.tasks.tokenizer import check_unicode

TASKS = ("transcribe", "translate")
# What other tools for Whisper call some of the settings.
_OTHER_NAMES = {
    "beam_size": "num_beams",
    "prompt": "initial_prompt",
    "return_timestamps": "timestamps",
    "without_timestamps": "timestamps",
}


@dataclass(frozen=True)
class SpeechSettings:
    """How a recording is transcribed. docs/speech.md describes each. The thresholds are those of Whisper's authors."""

    language: str | None = None
    timestamps: bool = True
    task: str = "transcribe"
    word_timestamps: bool = False
    initial_prompt: str | None = None
    condition_on_previous_text: bool = False
    num_beams: int = 1
    length_penalty: float = 1
    temperature: tuple[float, ...] = (0, 0.2, 0.4, 0.6, 0.8, 1)
    best_of: int = 1
    seed: int = 0
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1
    no_speech_threshold: float | None = 0.6
    max_new_tokens: int | None = None
    # With four windows, reading their own keys and values already takes longer than reading the decoder's weights.
    batch_size: int = 4
    request_id: int | str | None = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "SpeechSettings":
        """Make settings from a user's keywords. One temperature stands for a list of one."""
        check_setting_names(given, SpeechSettings, _OTHER_NAMES)
        values = {name: to_python(value) for name, value in given.items()}
        if "temperature" in values:
            temperature = values["temperature"]
            values["temperature"] = tuple(temperature) if isinstance(temperature, list | tuple) else (temperature,)
        return SpeechSettings(**values)

    def language_for(self, model: SpeechDescription) -> str | None:
        """Give the code of the spoken language, or None if it is to be detected. Refuse what `model` can't do."""
        name = None if self.language is None else self.language.lower()
        code = name and model.language_codes.get(name, name)
        if not model.language_tokens:
            if self.task != "transcribe" or code not in (None, "en"):
                raise OptionError(
                    "This model only transcribes English. Use a multilingual one, whose name has no '.en'."
                )
            return "en"
        if code is not None and code not in model.language_tokens:
            codes = ", ".join(sorted(model.language_tokens))
            raise OptionError(f"This model has no language {self.language!r}. Its codes are {codes}.")
        return code

    def __post_init__(self) -> None:
        """Raise `OptionError` for any setting of the wrong type or out of range."""
        for name in "timestamps", "word_timestamps", "condition_on_previous_text":
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in "language", "initial_prompt":
            self._require(name, isinstance(getattr(self, name), str | None), "a string or None")
        check_unicode(self.initial_prompt or "")
        for name in "compression_ratio_threshold", "logprob_threshold", "no_speech_threshold":
            self._require(name, getattr(self, name) is None or _is_finite(getattr(self, name)), "a number or None")
        for name in "num_beams", "best_of", "batch_size":
            check_count(name, getattr(self, name))
        check_count("seed", self.seed, least=0)
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens)
        self._require("request_id", isinstance(self.request_id, int | str | None), "a whole number or a string")
        self._require("task", self.task in TASKS, "'transcribe' or 'translate'")
        self._require("length_penalty", _is_finite(self.length_penalty), "a number")
        are_valid = bool(self.temperature) and all(_is_finite(x) and x >= 0 for x in self.temperature)
        self._require("temperature", are_valid, "a number of at least 0, or a list of those to try in turn")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise OptionError(f"{name} should be {expected}, not {getattr(self, name)!r}.")


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
