"""A model's own defaults for generation, which are read from Transformers' `GenerationConfig` and saved with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.program.encoding import read_checked, record
from tensorglass.tasks.generation.settings import Settings

# What Transformers uses, if neither the call nor the model says.
_ENCODER_DECODER_NEW_TOKENS = 20
_TOP_K = 50
# The settings that keep an answer from repeating itself, each with the value at which it does nothing.
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}
_SAME_SETTINGS = (
    *_PENALTIES,
    "num_beams",
    "length_penalty",
    "early_stopping",
    "min_length",
    "min_new_tokens",
    "max_new_tokens",
)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ENCODER_DECODER_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id")
# The fields that would change an answer and are never applied, each with the value at which it does nothing.
_UNSUPPORTED = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "force_words_ids": None,
    "penalty_alpha": 0,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "stop_strings": None,
}


@dataclass(frozen=True)
class GenerationConfig:
    """What a model's generation configuration asks for. Fields without a comment are Transformers'."""

    settings: dict[str, Any] = field(default_factory=dict)  # Defaults for a request's `Settings`.
    unsupported: list[str] = field(default_factory=list)  # The fields that can't be applied.
    max_length: int = 0
    forced_eos_tokens: list[int] = field(default_factory=list)
    bad_words: list[list[int]] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    encoder_no_repeat_ngram_size: int = 0
    renormalize_logits: bool = False

    def penalties_and_bans(self, given: Mapping[str, Any]) -> list[str]:
        """Name the fields that penalize or ban tokens, except those for which a request has `given` its own value."""
        penalties = [name for name, neutral in _PENALTIES.items() if self.settings.get(name, neutral) != neutral]
        bans = {
            "bad_words_ids": self.bad_words,
            "suppress_tokens": self.suppress_tokens,
            "begin_suppress_tokens": self.begin_suppress_tokens,
        }
        return [name for name in penalties if given.get(name) is None] + [name for name in bans if bans[name]]

    def as_dict(self) -> dict[str, Any]:
        return dict(_RECORD.write(self))

    @staticmethod
    def from_dict(stored: Mapping[str, Any], vocabulary: int) -> "GenerationConfig":
        """Read what `as_dict` gave, for a model with that many tokens. Raises `ValueError` for nonsense."""
        found: GenerationConfig = read_checked(_RECORD, stored)
        lists = [found.forced_eos_tokens, found.suppress_tokens, found.begin_suppress_tokens, *found.bad_words]
        if not all(_are_tokens(tokens, vocabulary) for tokens in lists) or not all(found.bad_words):
            raise ValueError("it names a token that the model does not have")
        if not found.settings.keys() <= {*_SAME_SETTINGS, *_SAMPLING, *_ENCODER_DECODER_SETTINGS}:
            raise ValueError("it has a default for a setting that takes none")
        Settings.parse({}, found.settings)
        return found


def read_generation_config(config: Any, stop_tokens: list[int], vocabulary: int, has_encoder: bool) -> GenerationConfig:
    """Convert Transformers' configuration. A field with a wrong value counts as unsupported, and stops nothing."""
    stated = {} if config is None else config.to_dict()
    fields = {name: value for name, value in stated.items() if value is not None}
    unsupported = [name for name, neutral in _UNSUPPORTED.items() if fields.get(name, neutral) != neutral]
    if fields.get("do_sample") and fields.get("num_beams", 1) != 1:
        unsupported.append("do_sample")
        del fields["do_sample"]

    def tokens_in(name: str, tokens: Any) -> list[int]:
        tokens = list(tokens) if isinstance(tokens, list | tuple) else [tokens]
        if not _are_tokens(tokens, vocabulary):
            unsupported.append(name)
        return [token for token in tokens if _are_tokens([token], vocabulary)]

    settings = {}
    for name, value in _default_settings(fields, has_encoder).items():
        try:
            settings[name] = getattr(Settings.parse({name: value}), name)
        except OptionError:
            unsupported.append(name)
    words = [tokens_in("bad_words_ids", word) for word in fields.get("bad_words_ids", ())]
    return GenerationConfig(
        settings=settings,
        max_length=int(fields.get("max_length", 0)),
        forced_eos_tokens=tokens_in("forced_eos_token_id", fields.get("forced_eos_token_id", [])),
        # Transformers never bans the end of an answer as a bad word.
        bad_words=[word for word in words if word and word not in [[token] for token in stop_tokens]],
        suppress_tokens=tokens_in("suppress_tokens", fields.get("suppress_tokens", [])),
        begin_suppress_tokens=tokens_in("begin_suppress_tokens", fields.get("begin_suppress_tokens", [])),
        encoder_no_repeat_ngram_size=int(fields.get("encoder_no_repeat_ngram_size", 0)),
        renormalize_logits=bool(fields.get("renormalize_logits")),
        unsupported=list(dict.fromkeys(unsupported)),
    )


def _default_settings(fields: dict[str, Any], has_encoder: bool) -> dict[str, Any]:
    """Pick out the fields that a request may overrule."""
    names = list(_SAME_SETTINGS)
    implied: dict[str, Any] = {}
    if fields.get("do_sample"):
        names += _SAMPLING
        implied |= {"temperature": 1, "top_k": _TOP_K}
    if has_encoder:
        names += _ENCODER_DECODER_SETTINGS
        implied["decoder_start_token_id"] = fields.get("bos_token_id")
        if "max_length" not in fields:
            implied["max_new_tokens"] = _ENCODER_DECODER_NEW_TOKENS
    return implied | {name: fields[name] for name in names if name in fields}


def _are_tokens(tokens: Any, vocabulary: int) -> bool:
    return isinstance(tokens, list) and all(type(token) is int and 0 <= token < vocabulary for token in tokens)


# These keys are the file format.
_RECORD = record(
    "generation",
    GenerationConfig,
    [
        "settings",
        "unsupported",
        "max_length",
        "forced_eos_tokens",
        "bad_words",
        "suppress_tokens",
        "begin_suppress_tokens",
        "encoder_no_repeat_ngram_size",
        "renormalize_logits",
    ],
)
