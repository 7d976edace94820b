"""Compiles a Transformers Whisper model, with its front end, into an encoder and a decoder. This needs PyTorch."""

import os
from dataclasses import replace
from typing import Any

import torch
import transformers

from tensorglass.backends.selection import select_backend
from tensorglass.compiler.progress import progress_bars
from tensorglass.errors import CaptureError
from tensorglass.options import Options
from tensorglass.system.garbage import without_full_collections
from tensorglass.tasks.generation.compiling import describe
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.encoder_decoder_compiling import FrontEnd, compile_encoder_decoder
from tensorglass.tasks.generation.engine_pair import EnginePair
from tensorglass.tasks.generation.pretrained_model import stored_config, unwrap
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.pretrained import in_float32, load_pretrained
from tensorglass.tasks.pretrained_errors import explaining_lack_of_memory
from tensorglass.tasks.pretrained_tokenizer import open_tokenizer
from tensorglass.tasks.speech.description import SpeechDescription
from tensorglass.tasks.speech.log_mel import LogMel
from tensorglass.tasks.speech.pretrained_whisper import alignment_heads, describe_whisper

# The front end's module path. It is never quantized, since a spectrum spans eight powers of ten.
_FRONT_END = "front_end"


@without_full_collections()
@explaining_lack_of_memory("compile the model")
@progress_bars()
def compile_whisper(
    given: Any, tokenizer: Any, options: Options, cache_dtype: str, revision: str | None
) -> tuple[EnginePair, Description, SpeechDescription]:
    """Compile the model that is `given` by its name, its folder or as an object."""
    select_backend(options, is_language_model=True)  # It refuses a GPU before the checkpoint is fetched.
    model = _open_whisper(given, revision)
    tokenizer = open_tokenizer(tokenizer, given, model, revision)
    if tokenizer is None:
        raise CaptureError("The model has no tokenizer. Pass the name of the model that it came from as tokenizer=.")
    speech = describe_whisper(model, tokenizer)
    description = describe(model, [speech.end_token], tokenizer, options, Ranks())
    # Whisper's checkpoints differ only in the number of mel bins.
    extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    noise = torch.rand(speech.window_samples, dtype=torch.float32, generator=torch.Generator().manual_seed(0)) - 0.5
    if options.precision != "float32":
        options = replace(options, keep_float32=(*options.keep_float32, _FRONT_END))
    engines, description = compile_encoder_decoder(
        model, options, cache_dtype, description, FrontEnd(LogMel(extractor), noise), alignment_heads(model)
    )
    return engines, description, speech


def _open_whisper(given: Any, revision: str | None) -> Any:
    """Give a Whisper model in float32 on the CPU. One that the user passed is not changed."""
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        purpose = "a Whisper model"
        config = stored_config(name, revision, purpose)
        if config is not None and not isinstance(config, transformers.WhisperConfig):
            raise CaptureError(f"'{name}' can't be a Transcriber, since it is a {config.model_type} and not a Whisper.")
        given = load_pretrained(transformers.AutoModelForSpeechSeq2Seq, name, purpose, revision=revision)
    model = unwrap(given)
    if not isinstance(model, transformers.WhisperForConditionalGeneration):
        raise CaptureError(
            f"A Transcriber is made from a name, a folder or a WhisperForConditionalGeneration, not a "
            f"{type(given).__name__}."
        )
    return in_float32(model)
