"""Opens the Transformers model behind what a user passes, and reads its configuration. This needs PyTorch."""

import inspect
import os
from typing import Any

import transformers

from tensorglass.errors import CaptureError
from tensorglass.system.imports import is_imported
from tensorglass.tasks.generation.causal_lm import unsupported
from tensorglass.tasks.pretrained import in_float32, load_pretrained
from tensorglass.tasks.pretrained_errors import explaining_failures

# These kinds of RoPE scaling stretch the positions that the model was trained on by their `factor`.
_STRETCHING_ROPES = ("yarn", "linear")
_DEQUANTIZED_METHODS = ("fp8", "mxfp4")
NOT_FROM_TEXT = "it is an encoder-decoder whose encoder does not read text. Whisper is a tg.Transcriber"


def open_model(given: Any, revision: str | None = None) -> Any:
    """Return a language model in float32 on the CPU, from a name, a folder or a model, which is not changed.

    Its matrices stay in the checkpoint, or in the given model.
    """
    model = _load_pretrained(os.fspath(given), revision) if isinstance(given, str | os.PathLike) else unwrap(given)
    if not isinstance(model, transformers.PreTrainedModel):
        raise CaptureError(
            f"A LanguageModel is made from a name, a folder or a Transformers model, not a {type(given).__name__}."
        )
    if not model.can_generate():
        raise unsupported(model, "it is no decoder with a language-model head")
    attends_to_encoder = "encoder_outputs" in inspect.signature(model.forward).parameters
    lacks_encoder = attends_to_encoder and not model.config.is_encoder_decoder
    if lacks_encoder and "audio" in getattr(model, "input_modalities", ()):
        raise unsupported(model, "it is the decoder of a speech model, and needs its encoder's output")
    return in_float32(model)


def _load_pretrained(name: str, revision: str | None) -> Any:
    """Open a causal language model or an encoder-decoder from the Hugging Face hub or a folder."""
    purpose = "a causal language model"
    config = stored_config(name, revision, purpose)
    if config is None or not config.is_encoder_decoder:
        return load_pretrained(_decoder_class(config), name, purpose, revision=revision, **_dequantizing(config))
    if type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise CaptureError(f"'{name}' can't be a LanguageModel, since {NOT_FROM_TEXT}.")
    return load_pretrained(transformers.AutoModelForSeq2SeqLM, name, "an encoder-decoder", revision=revision)


def _decoder_class(config: Any) -> Any:
    """Choose the class that opens a decoder. Some that also read images have none for text alone."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _dequantizing(config: Any) -> dict[str, Any]:
    """Give the keywords that make Transformers turn a quantized checkpoint's weights into floats.

    Depending on the machine and its packages, it would otherwise swap in kernels from the hub, which can't be traced.
    """
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") not in _DEQUANTIZED_METHODS:
        return {}
    config.quantization_config = stored | {"dequantize": True}
    return {"config": config}


def stored_config(name: str, revision: str | None, purpose: str) -> Any:
    """Read a checkpoint's configuration. An adapter has none."""
    # Left unset, `trust_remote_code` makes Transformers ask on standard input.
    settings = {"revision": revision, "trust_remote_code": False}
    with explaining_failures(name, purpose):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(name, **settings)
        return transformers.AutoConfig.from_pretrained(name, **settings) if "model_type" in stored else None


def unwrap(given: Any) -> Any:
    """Return the model inside the wrappers of `torch.compile` and PEFT. An adapter's layers are part of that model."""
    model = getattr(given, "_orig_mod", given)
    if not is_imported("peft"):
        return model
    import peft

    if not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model
    for name in model.active_adapters:
        adapter = model.peft_config[name]
        if adapter.is_prompt_learning:
            raise unsupported(model, "its adapter puts virtual tokens before the prompt")
        if getattr(adapter, "alora_invocation_tokens", None):
            raise unsupported(model, "its adapter is switched on by tokens in the prompt")
    if isinstance(model.base_model, peft.XLoraModel):
        raise unsupported(model, "its adapter runs the model twice")
    return unwrap(model.base_model.model)


def generation_config_of(given: Any, model: Any) -> Any:
    """Return Transformers' generation configuration, or None. A wrapper's comes before its model's."""
    return getattr(given, "generation_config", model.generation_config)


def end_tokens(given: Any, model: Any) -> list[int]:
    """List the tokens that end an answer."""
    tokens = getattr(generation_config_of(given, model), "eos_token_id", None)
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def context_length(config: Any) -> int:
    """Return the most positions that the model is made for, with its RoPE scaling, or 0 if it states none."""
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    stated: int = next((getattr(config, name) for name in names if getattr(config, name, None)), 0)
    rope = getattr(config, "rope_parameters", None) or {}
    # Where each type of layer has its own, a sliding window's layers never see a long distance.
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") not in _STRETCHING_ROPES or not rope.get("factor"):
        return stated
    trained = rope.get("original_max_position_embeddings") or stated
    # Some configurations state the stretched length already.
    return max(stated, int(trained * rope["factor"]))
