"""Opens the Transformers model behind what a user passes, and reads its configuration. This needs PyTorch."""

import copy
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers

from tensorglass.errors import CaptureError, FileError
from tensorglass.system.imports import is_imported
from tensorglass.tables import first_line
from tensorglass.tasks.generation.causal_lm import unsupported

# These kinds of RoPE scaling stretch the positions that the model was trained on by their `factor`.
_STRETCHING_ROPES = ("yarn", "linear")


def open_model(given: Any) -> Any:
    """Return a causal language model in float32 on the CPU, from a name, a folder or a model, which is not changed."""
    model = _load_pretrained(os.fspath(given)) if isinstance(given, str | os.PathLike) else _unwrap(given)
    if not isinstance(model, transformers.PreTrainedModel):
        raise CaptureError(
            f"A LanguageModel is made from a name, a folder or a Transformers model, not a {type(given).__name__}."
        )
    if model.config.is_encoder_decoder or not model.can_generate():
        raise unsupported(model, "it is no decoder with a language-model head")
    attends_to_encoder = "encoder_outputs" in inspect.signature(model.forward).parameters
    if attends_to_encoder and "audio" in getattr(model, "input_modalities", ()):
        raise unsupported(model, "it is the decoder of a speech model, and needs its encoder's output")
    needs_no_conversion = all(x.dtype is torch.float32 and x.is_cpu for x in model.parameters())
    return model if needs_no_conversion else copy.deepcopy(model).to("cpu", torch.float32)


def _load_pretrained(name: str) -> Any:
    """Load a causal language model from the Hugging Face hub or a folder, and refuse one that is not whole."""

    def load(from_pretrained: Callable[..., Any], **settings: Any) -> Any:
        try:
            # Left unset, this makes Transformers ask on standard input.
            return from_pretrained(name, trust_remote_code=False, **settings)
        except Exception as error:  # The hub's client raises many kinds, for a wrong name as for a lost connection.
            raise FileError(f"Can't load '{name}' as a causal language model: {first_line(error)}") from None

    # Of an encoder-decoder, Transformers would load the decoder alone, and change the configuration to match.
    stored, _ = load(transformers.PreTrainedConfig.get_config_dict)
    if "model_type" in stored and load(transformers.AutoConfig.from_pretrained).is_encoder_decoder:
        raise CaptureError(f"'{name}' can't be a LanguageModel, since it is an encoder-decoder.")
    model, loading_info = load(
        transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32, output_loading_info=True
    )
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise FileError(f"'{name}' lacks weights that a language model needs, such as {missing[0]}.")
    return model


def _unwrap(given: Any) -> Any:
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
    return _unwrap(model.base_model.model)


def end_tokens(given: Any, model: Any) -> list[int]:
    """List the tokens that end an answer. A wrapper's generation configuration comes before its model's."""
    generation_config = getattr(given, "generation_config", model.generation_config)
    tokens = getattr(generation_config, "eos_token_id", None)
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def context_length(config: Any) -> int:
    """Return the most positions that the model is made for, with its RoPE scaling, or 0 if it states none."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    # Where each type of layer has its own, a sliding window's layers never see a long distance.
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") not in _STRETCHING_ROPES or not rope.get("factor"):
        return stated
    trained = rope.get("original_max_position_embeddings") or stated
    # Some configurations state the stretched length already.
    return max(stated, int(trained * rope["factor"]))
