"""Lists the logits processors that a request's settings ask for, in Transformers' order."""

import sys

from tensorglass.tasks.generation.generation_config import GenerationConfig
from tensorglass.tasks.generation.processors import (
    BadWords,
    Bias,
    Callback,
    CountPenalty,
    Force,
    NoRepeatedNgram,
    Processor,
    RepetitionPenalty,
    SuppressTokens,
)
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings


def processors_of(
    sequence: Sequence, settings: Settings, config: GenerationConfig, vocabulary: int, constraint: Processor | None
) -> list[Processor]:
    """List `sequence`'s processors. The constraint comes last, so that nothing can allow what it bans."""
    prompt_length = sequence.prompt_length
    processors: list[Processor] = []
    if settings.logit_bias:
        processors.append(Bias(settings.logit_bias))
    if settings.repetition_penalty != 1:
        processors.append(RepetitionPenalty(float(settings.repetition_penalty)))
    if settings.presence_penalty or settings.frequency_penalty:
        presence = float(settings.presence_penalty)
        processors.append(CountPenalty(presence, float(settings.frequency_penalty), prompt_length))
    if settings.no_repeat_ngram_size:
        processors.append(NoRepeatedNgram(settings.no_repeat_ngram_size))
    if config.encoder_no_repeat_ngram_size:
        processors.append(NoRepeatedNgram(config.encoder_no_repeat_ngram_size, sequence.given_tokens))
    if config.bad_words:
        processors.append(BadWords(config.bad_words))
    min_length = settings.min_length if settings.min_new_tokens is None else prompt_length + settings.min_new_tokens
    if min_length > prompt_length:
        known = [token for token in sequence.stop_tokens if token < vocabulary]
        processors.append(SuppressTokens(known, range(min_length)))
    if settings.forced_bos_token_id is not None:
        processors.append(Force([settings.forced_bos_token_id], length=1))
    # An answer that is cut short must not pass for one that met its constraint.
    if config.forced_eos_tokens and constraint is None:
        processors.append(Force(config.forced_eos_tokens, length=sequence.max_length - 1))
    if config.suppress_tokens:
        processors.append(SuppressTokens(config.suppress_tokens, range(sys.maxsize)))
    if config.begin_suppress_tokens:
        first = first_free_position(prompt_length, settings)
        processors.append(SuppressTokens(config.begin_suppress_tokens, range(first, first + 1)))
    if settings.logits_callback is not None:
        processors.append(Callback(settings.logits_callback))
    if constraint is not None:
        processors.append(constraint)
    return processors


def first_free_position(prompt_length: int, settings: Settings) -> int:
    """Return the position of the first token that the model chooses."""
    return prompt_length if settings.forced_bos_token_id is None else prompt_length + 1
