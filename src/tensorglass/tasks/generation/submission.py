"""Checks a prompt and its settings, and makes the sequence that the scheduler runs for them."""

import bisect
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorglass.errors import OptionError
from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.beams import BeamSearch
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.detokenizer import TextStream
from tensorglass.tasks.generation.encoder_config import EncoderConfig
from tensorglass.tasks.generation.kv_cache import CacheLayout, pages_for
from tensorglass.tasks.generation.processors import (
    BadWords,
    Force,
    NoRepeatedNgram,
    Processor,
    RepetitionPenalty,
    Suppress,
)
from tensorglass.tasks.generation.prompts import PromptEncoder, is_text
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.generation.source import Source

_ENCODER_DECODER_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id")


class SequenceMaker:
    """Turns one model's requests into sequences.

    Attributes:
        context_length: The most tokens in a sequence: the model's limit, or the KV cache's if that is less.
        prompts: Tokenizes prompts. For an encoder-decoder it has the encoder's limits.
    """

    def __init__(self, model: Description, layout: CacheLayout) -> None:
        self._model = model
        self._layout = layout
        self._has_encoder = model.encoder_config is not None
        self._config = config = model.encoder_config or EncoderConfig()
        # An encoder's input and its answer each need a page at least.
        capacity = layout.max_length - (PAGE if self._has_encoder else 0)
        if capacity < 1:
            raise OptionError(
                f"cache_bytes is {layout.budget:,}, and a request takes at least two pages of {layout.page_bytes:,}."
            )
        self.context_length = min(model.context_length or capacity, capacity)
        if self._has_encoder:
            model = replace(model, vocabulary=config.source_vocabulary, context_length=config.source_length)
        self.prompts = PromptEncoder(model, min(model.context_length or capacity, capacity))

    def generating(self, request_id: int | str, prompt: Any, given: Mapping[str, Any]) -> Sequence:
        """Make the sequence that generates the answer to `prompt`, with the `given` settings."""
        model = self._model
        settings = self._checked(Settings.parse(given, self._config.settings))
        tokens = self.prompts.encode(prompt, settings.chat_variables)
        source = None
        if self._has_encoder:
            source = Source(np.array(tokens, np.int64), len(tokens))
            tokens = [self._start_token(settings)]
        text_stream = None
        if is_text(prompt) or settings.stop:
            text_stream = TextStream.start(self.prompts.tokenizer, tokens, settings)
        max_length = self._max_length(len(tokens), source, settings)
        stop_tokens = frozenset(model.stop_tokens if settings.stop_tokens is None else settings.stop_tokens)
        processors = self._processors(settings, source, stop_tokens, max_length)
        has_beams = settings.num_beams > 1
        return Sequence(
            id=request_id,
            tokens=tokens,
            prompt_length=len(tokens),
            max_length=max_length,
            stop_tokens=stop_tokens,
            sampler=Sampler(settings, processors),
            text_stream=text_stream,
            fingerprint=settings.fingerprint(),
            speculates=settings.speculate and not has_beams,
            source=source,
            search=BeamSearch(settings, processors, self._config.renormalize_logits) if has_beams else None,
            finish_reason="length" if max_length == len(tokens) else None,
        )

    def scoring(self, request_id: int | str, prompt: Any, answer: Any) -> Sequence:
        """Make the sequence that collects the logits at each of the decoder's positions, and generates nothing."""
        sequence = self.generating(request_id, prompt, {"num_beams": 1})
        tokens = sequence.tokens
        if answer is not None:
            if sequence.source is None:
                raise OptionError(
                    "Only an encoder-decoder takes an answer. Otherwise, put it at the end of the prompt."
                )
            room = min(self.context_length, self._layout.max_length - pages_for(sequence.source.length) * PAGE)
            tokens = tokens + (PromptEncoder(self._model, room - 1).encode(answer, {}) if len(answer) else [])
        return replace(sequence, tokens=tokens, prompt_length=len(tokens), logits=[], finish_reason=None)

    def _checked(self, settings: Settings) -> Settings:
        """Raise `OptionError` for a setting that does not suit this model."""
        highest = self._model.vocabulary - 1
        if not all(0 <= token <= highest for token in settings.stop_tokens or ()):
            raise OptionError(f"stop_tokens should be from 0 to {highest}, not {settings.stop_tokens}.")
        for name in _ENCODER_DECODER_SETTINGS:
            token = getattr(settings, name)
            if token is not None and not self._has_encoder:
                raise OptionError(f"{name} is only for encoder-decoders. End the prompt with that token instead.")
            if token is not None and token > highest:
                raise OptionError(f"{name} should be from 0 to {highest}, not {token}.")
        return settings

    def _start_token(self, settings: Settings) -> int:
        if settings.decoder_start_token_id is None:
            raise OptionError(
                "The model does not say which token its decoder starts with. Pass decoder_start_token_id."
            )
        return settings.decoder_start_token_id

    def _max_length(self, prompt_length: int, source: Source | None, settings: Settings) -> int:
        """Find the length at which generation ends. Alone, a request must fit the KV cache with all its beams."""
        layout = self._layout
        wanted = min(prompt_length + settings.max_new_tokens, self.context_length)
        room = layout.budget - (pages_for(source.length) * layout.page_bytes if source else 0)
        # Beams that are computed again with other RoPE frequencies may each have their own copy of the prompt.
        shared = 0 if self._model.long_rope_recomputes else prompt_length

        def needed(length: int) -> int:
            return layout.bytes_for(length, settings.num_beams, shared)

        if wanted == prompt_length or needed(wanted) <= room:
            return wanted
        fitting = bisect.bisect_right(range(prompt_length + 1, wanted), room, key=needed)
        if not fitting:
            raise OptionError(
                f"cache_bytes has room for {room:,} bytes, and {settings.num_beams} beams of this prompt take at least "
                f"{needed(prompt_length + 1):,}."
            )
        return prompt_length + fitting

    def _processors(
        self, settings: Settings, source: Source | None, stop_tokens: frozenset[int], max_length: int
    ) -> list[Processor]:
        """List the logits processors that a request needs, in Transformers' order."""
        config = self._config
        processors: list[Processor] = []
        if config.repetition_penalty != 1:
            processors.append(RepetitionPenalty(config.repetition_penalty))
        if settings.no_repeat_ngram_size:
            processors.append(NoRepeatedNgram(settings.no_repeat_ngram_size))
        if config.encoder_no_repeat_ngram_size and source:
            processors.append(NoRepeatedNgram(config.encoder_no_repeat_ngram_size, source.input.tolist()))
        if config.bad_words:
            processors.append(BadWords(config.bad_words))
        if settings.min_length:
            known = [token for token in stop_tokens if token < self._model.vocabulary]
            processors.append(Suppress(known, range(settings.min_length)))
        if settings.forced_bos_token_id is not None:
            processors.append(Force([settings.forced_bos_token_id], length=1))
        if config.forced_eos_tokens:
            processors.append(Force(config.forced_eos_tokens, length=max_length - 1))
        if config.suppress_tokens:
            processors.append(Suppress(config.suppress_tokens, range(sys.maxsize)))
        if config.begin_suppress_tokens:
            first_free = 1 if settings.forced_bos_token_id is None else 2
            processors.append(Suppress(config.begin_suppress_tokens, range(first_free, first_free + 1)))
        return processors
