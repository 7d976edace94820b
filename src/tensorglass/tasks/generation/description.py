"""The metadata that generation needs besides the engine. A saved model keeps it as JSON, in its `language` section."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from tensorglass.errors import FileError
from tensorglass.program.encoding import read_checked, record
from tensorglass.program.engine_file import LANGUAGE, EngineFile
from tensorglass.tasks.generation.encoder_config import EncoderConfig
from tensorglass.tasks.generation.generation_config import GenerationConfig


@dataclass(frozen=True)
class Description:
    """A language model's sizes, tokenizer and chat template, and how it is split over ranks."""

    vocabulary: int
    context_length: int  # 0 if the model states none.
    layers: int  # On this rank.
    stop_tokens: list[int]
    tokenizer: str  # In the format of the `tokenizers` library, or empty.
    chat_template: str
    special_tokens: dict[str, str]
    tensor_parallel: int
    pipeline_parallel: int
    rank: int
    fingerprint: int  # Of the whole model and its precision, by which ranks check that they hold the same one.
    # The first release's files lack the rest, and get these defaults.
    named_chat_templates: dict[str, str] = field(default_factory=dict)  # Other than the default one.
    split_special_tokens: bool = False
    sanitize_control_tokens: bool = False
    lists_control_tokens: bool = False  # If not, they are inferred from the template.
    control_tokens: list[str] = field(default_factory=list)
    clean_up_spaces: bool = False
    # For each group of attention layers that share pages: its sliding window or 0, and its layers on this rank.
    caches: list[list[int]] = field(default_factory=list)
    # For each shape of recurrent state, how many states of that shape a request has on this rank.
    states: list[int] = field(default_factory=list)
    long_rope_threshold: int = 0  # If not 0, longer sequences have other RoPE frequencies.
    long_rope_recomputes: bool = False
    encoder: dict[str, Any] = field(default_factory=dict)  # An encoder-decoder's `EncoderConfig`, as it is stored.
    generation: dict[str, Any] = field(default_factory=dict)  # Its `GenerationConfig`, likewise.

    @property
    def encoder_config(self) -> EncoderConfig | None:
        return EncoderConfig.from_dict(self.encoder) if self.encoder else None

    @property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig.from_dict(self.generation, self.vocabulary)

    @property
    def cache_groups(self) -> list[list[int]]:
        """`caches`, also for a file that lacks them, all of whose layers share their pages."""
        return self.caches if self.caches or self.states else [[0, self.layers]]

    def encode(self) -> bytes:
        return json.dumps(_RECORD.write(self)).encode()

    @staticmethod
    def read(file: EngineFile) -> "Description":
        """Read and validate the description in a saved language model."""
        if LANGUAGE not in file.container.sections:
            raise FileError(f"'{file.container.name}' is an engine, but not a language model. Open it with tg.load.")
        with file.reading(LANGUAGE):
            found: Description = read_checked(_RECORD, json.loads(bytes(file.container.section(LANGUAGE))))
            if min(found.vocabulary, found.layers, found.tensor_parallel, found.pipeline_parallel) < 1:
                raise ValueError("one of its counts is not positive")
            if not all(isinstance(source, str) for source in found.named_chat_templates.values()):
                raise ValueError("one of its chat templates is not text")
            if not all(isinstance(group, list) and len(group) == 2 for group in found.caches):
                raise ValueError("one of its caches is not a window and a count")
            counts = [*itertools.chain(*found.caches), *found.states, found.long_rope_threshold]
            if not all(type(count) is int and count >= 0 for count in counts):
                raise ValueError("one of its caches' sizes is not a count")
            # These check what they read.
            EncoderConfig.from_dict(found.encoder)
            GenerationConfig.from_dict(found.generation, found.vocabulary)
            return found


# These keys are the file format.
_RECORD = record(
    LANGUAGE,
    Description,
    [
        "vocabulary",
        "context_length",
        "layers",
        "stop_tokens",
        "tokenizer",
        "chat_template",
        "special_tokens",
        "tensor_parallel",
        "pipeline_parallel",
        "rank",
        "fingerprint",
        "named_chat_templates",
        "split_special_tokens",
        "sanitize_control_tokens",
        "lists_control_tokens",
        "control_tokens",
        "clean_up_spaces",
        "caches",
        "states",
        "long_rope_threshold",
        "long_rope_recomputes",
        "encoder",
        "generation",
    ],
)
