"""Reads an encoder-decoder's generation configuration, so that a call means what it does in Transformers."""

import warnings
from typing import Any

from tensorglass.errors import TensorglassWarning
from tensorglass.tasks.generation.encoder_config import EncoderConfig

# What Transformers generates at most, if neither the call nor the model says.
_NEW_TOKENS = 20
_TOP_K = 50
_SAME_SETTINGS = (
    "num_beams",
    "length_penalty",
    "early_stopping",
    "no_repeat_ngram_size",
    "min_length",
    "forced_bos_token_id",
    "max_new_tokens",
)
# The fields that would change an answer and are not applied, each with the value at which it does nothing.
_IGNORED = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "force_words_ids": None,
    "penalty_alpha": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "stop_strings": None,
}


def read_generation_config(config: Any, stop_tokens: list[int]) -> EncoderConfig:
    """Convert a `GenerationConfig`, and warn of what is left out. The caller fills in the encoder's limits."""
    fields = {name: value for name, value in config.to_dict().items() if value is not None}
    ignored = [name for name, neutral in _IGNORED.items() if fields.get(name, neutral) != neutral]
    if fields.get("do_sample") and fields.get("num_beams", 1) > 1:
        ignored.append("do_sample")
        del fields["do_sample"]
    if ignored:
        message = f"The model's generation configuration sets {', '.join(ignored)}, which Tensorglass does not apply."
        warnings.warn(message, TensorglassWarning, stacklevel=2)
    forced_eos = fields.get("forced_eos_token_id", [])
    # Transformers never bans the end of an answer as a bad word.
    bad_words = [list(word) for word in fields.get("bad_words_ids", ()) if word not in [[x] for x in stop_tokens]]
    return EncoderConfig(
        settings=_default_settings(fields),
        forced_eos_tokens=[forced_eos] if isinstance(forced_eos, int) else list(forced_eos),
        bad_words=bad_words,
        suppress_tokens=list(fields.get("suppress_tokens", ())),
        begin_suppress_tokens=list(fields.get("begin_suppress_tokens", ())),
        repetition_penalty=float(fields.get("repetition_penalty", 1)),
        encoder_no_repeat_ngram_size=fields.get("encoder_no_repeat_ngram_size", 0),
        renormalize_logits=bool(fields.get("renormalize_logits")),
    )


def _default_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Pick out the fields that a request may overrule. Transformers' lengths count the decoder's start token."""
    settings = {name: fields[name] for name in _SAME_SETTINGS if name in fields}
    settings.setdefault("max_new_tokens", fields["max_length"] - 1 if "max_length" in fields else _NEW_TOKENS)
    settings["decoder_start_token_id"] = fields.get("decoder_start_token_id", fields.get("bos_token_id"))
    if "min_new_tokens" in fields:
        settings["min_length"] = fields["min_new_tokens"] + 1
    if fields.get("do_sample"):
        settings["temperature"] = fields.get("temperature", 1)
        settings["top_k"] = fields.get("top_k", _TOP_K)
        settings["top_p"] = fields.get("top_p")
    return settings
