"""Reads what transcribing needs from a Transformers Whisper model's configurations and its tokenizer."""

from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from tensorglass.errors import CaptureError
from tensorglass.tasks.speech.description import SpeechDescription
from tensorglass.tasks.speech.settings import TASKS

# An English-only checkpoint has one token fewer. Only this tells the two apart in an old generation configuration.
_LEAST_MULTILINGUAL_VOCABULARY = 51865


def describe_whisper(model: Any, tokenizer: Any) -> SpeechDescription:
    """Describe a model. The control tokens come from the tokenizer, since many fine-tuned models don't list them."""
    config = model.config
    generation = model.generation_config
    vocabulary = tokenizer.get_vocab()

    def token(name: str) -> int:
        if f"<|{name}|>" not in vocabulary:
            raise CaptureError(f"The tokenizer is not Whisper's, since it has no token <|{name}|>.")
        return int(vocabulary[f"<|{name}|>"])

    is_multilingual = getattr(generation, "is_multilingual", config.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY)
    codes = [code for code in LANGUAGES if is_multilingual and f"<|{code}|>" in vocabulary]
    latest_first_timestamp = getattr(generation, "max_initial_timestamp_index", None)
    description = SpeechDescription(
        positions=config.max_source_positions,
        end_token=token("endoftext"),
        start_token=token("startoftranscript"),
        previous_token=token("startofprev"),
        no_speech_token=token("notimestamps") - 1,  # Its spelling differs between checkpoints.
        no_timestamps_token=token("notimestamps"),
        language_tokens={code: token(code) for code in codes},
        language_codes=dict(TO_LANGUAGE_CODE),
        task_tokens={task: token(task) for task in TASKS if is_multilingual},
        suppressed_tokens=[x for x in generation.suppress_tokens or () if 0 <= x < config.vocab_size],
        suppressed_first_tokens=[x for x in generation.begin_suppress_tokens or () if 0 <= x < config.vocab_size],
        latest_first_timestamp=config.max_source_positions
        if latest_first_timestamp is None
        else latest_first_timestamp,
        median_filter_width=config.median_filter_width,
    )
    if not description.fits(config.vocab_size):
        raise CaptureError(f"The tokenizer's control tokens are not all among the model's {config.vocab_size:,}.")
    return description


def alignment_heads(model: Any) -> list[tuple[int, int]]:
    """List the layers and heads whose cross-attention follows the speech.

    If the model names none, or a distilled one has its teacher's, they are all those in the decoder's second half.
    """
    layers = model.config.decoder_layers
    heads = model.config.decoder_attention_heads
    named = [(layer, head) for layer, head in getattr(model.generation_config, "alignment_heads", None) or ()]
    if named and all(layer < layers and head < heads for layer, head in named):
        return named
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
