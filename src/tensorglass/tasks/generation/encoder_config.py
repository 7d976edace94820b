"""What an encoder-decoder adds to its description."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorglass.program.encoding import read_checked, record


@dataclass(frozen=True)
class EncoderConfig:
    """The part of a `Description` that only an encoder-decoder has."""

    source_length: int = 0  # The most tokens that the encoder reads, or 0 if it states no limit.
    source_vocabulary: int = 0  # 0 if it reads no tokens.
    aligned_heads: list[list[int]] = field(default_factory=list)  # Each is a layer and a head of cross-attention.

    def as_dict(self) -> dict[str, Any]:
        return dict(_RECORD.write(self))

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "EncoderConfig":
        """Read what `as_dict` gave. Raises `ValueError` for a field of the wrong type."""
        found: EncoderConfig = read_checked(_RECORD, stored)
        return found


# These keys are the file format.
_RECORD = record("encoder", EncoderConfig, ["source_length", "source_vocabulary", "aligned_heads"])
