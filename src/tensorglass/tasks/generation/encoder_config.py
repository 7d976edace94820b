"""What an encoder-decoder adds to its description: its encoder's limits and its generation configuration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.program.encoding import read_checked, record
from tensorglass.tasks.generation.settings import Settings


@dataclass(frozen=True)
class EncoderConfig:
    """The part of a `Description` that only an encoder-decoder has. Fields without a comment are Transformers'."""

    source_length: int = 0  # The most tokens that the encoder reads, or 0 if it states no limit.
    source_vocabulary: int = 0  # 0 if it reads no tokens.
    aligned_heads: list[list[int]] = field(default_factory=list)  # Each is a layer and a head of cross-attention.
    settings: dict[str, Any] = field(default_factory=dict)  # The model's defaults for a request's `Settings`.
    forced_eos_tokens: list[int] = field(default_factory=list)
    bad_words: list[list[int]] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    repetition_penalty: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    renormalize_logits: bool = False

    def as_dict(self) -> dict[str, Any]:
        return dict(_RECORD.write(self))

    @staticmethod
    def from_dict(stored: Mapping[str, Any], vocabulary: int) -> "EncoderConfig":
        """Read what `as_dict` gave, for a decoder with that many tokens. Raises `ValueError` for nonsense."""
        found: EncoderConfig = read_checked(_RECORD, stored)
        lists = [found.forced_eos_tokens, found.suppress_tokens, found.begin_suppress_tokens, *found.bad_words]
        if not all(type(token) is int and 0 <= token < vocabulary for tokens in lists for token in tokens):
            raise ValueError("it names a token that the model does not have")
        try:
            Settings.parse({}, found.settings)
        except OptionError as error:
            raise ValueError(str(error)) from None
        return found


# These keys are the file format.
_RECORD = record(
    "encoder",
    EncoderConfig,
    [
        "source_length",
        "source_vocabulary",
        "aligned_heads",
        "settings",
        "forced_eos_tokens",
        "bad_words",
        "suppress_tokens",
        "begin_suppress_tokens",
        "repetition_penalty",
        "encoder_no_repeat_ngram_size",
        "renormalize_logits",
    ],
)
