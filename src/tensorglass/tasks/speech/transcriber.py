"""Defines `tg.Transcriber`, the public class that compiles or loads a Whisper model and transcribes with it."""

import contextlib
import numbers
import os
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from tensorglass.api.engine import core_of
from tensorglass.engine.files import open_file
from tensorglass.errors import FileError, OptionError, UnsupportedSystem
from tensorglass.options import Options
from tensorglass.program.container import Section
from tensorglass.program.engine_file import LANGUAGE, SPEECH
from tensorglass.system.files import Path
from tensorglass.tasks.arguments import check_count
from tensorglass.tasks.generation.batcher import MAX_BATCH_TOKENS, GenerationBatcher
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.engine_pair import EnginePair
from tensorglass.tasks.generation.model_options import check_revision, choose_cache_dtype
from tensorglass.tasks.generation.model_runner import ModelRunner
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.usage import Usage
from tensorglass.tasks.loop import RequestLoop
from tensorglass.tasks.speech.audio import read_blocks
from tensorglass.tasks.speech.decoder import Whisper
from tensorglass.tasks.speech.description import SpeechDescription
from tensorglass.tasks.speech.samples import SAMPLE_RATE, Samples
from tensorglass.tasks.speech.settings import SpeechSettings
from tensorglass.tasks.speech.transcript import Segment, Transcript
from tensorglass.tasks.speech.transcription import Transcription
from tensorglass.tasks.task import Task
from tensorglass.tasks.tokenizer import Tokenizer

# This holds one window of the largest Whisper with ten beams, in float32. Only the pages that are used take memory.
CACHE_BYTES = 2 << 30


class Transcriber(Task):
    """A Whisper model that turns recordings of any length into text. Any threads may use it at once.

    Args:
        model: A Hugging Face name or folder, or a Transformers or PEFT model, which is left as it was.
        tokenizer: A name, a folder or a Transformers tokenizer. By default, the model's own.
        cache_bytes: The budget for the KV cache, which also holds the encoded windows.
        cache_dtype: As for `tg.LanguageModel`.
        revision: The branch, tag or commit of a model on the hub.
        options: As for `tg.compile`.
    """

    _engine: EnginePair

    def __init__(
        self,
        model: Any,
        precision: str = "float32",
        *,
        tokenizer: Any = None,
        cache_bytes: int = CACHE_BYTES,
        cache_dtype: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        check_count("cache_bytes", cache_bytes)
        check_revision(revision, model)
        parsed = Options.parse(options | {"precision": precision})
        if parsed.calibration is not None:
            raise OptionError("A Transcriber is not calibrated. Name the layers to leave out in keep_float32.")
        cache_dtype = choose_cache_dtype(cache_dtype, parsed.precision)
        if isinstance(model, str | os.PathLike) and os.path.isfile(model):
            raise FileError(f"'{os.fspath(model)}' is a file. If it is a saved model, open it with tg.load.")
        try:
            from tensorglass.tasks.speech.compiling import compile_whisper
        except ModuleNotFoundError as error:
            raise UnsupportedSystem(
                f"Compiling a transcriber needs the package {error.name}. Install Tensorglass's extra 'transformers'."
            ) from None
        self._start(*compile_whisper(model, tokenizer, parsed, cache_dtype, revision), cache_bytes)

    @classmethod
    def load(
        cls, path: Path, trust_code: bool = True, *, cache_bytes: int = CACHE_BYTES, **options: Any
    ) -> "Transcriber":
        """Load a transcriber that `save` wrote. This needs no PyTorch."""
        check_count("cache_bytes", cache_bytes)
        file = open_file(path)
        if SPEECH not in file.container.sections:
            raise FileError(f"'{file.container.name}' is an engine, but not a transcriber. Open it with tg.load.")
        description = Description.read(file)
        speech = SpeechDescription.read(file, description.vocabulary)
        loaded = cls.__new__(cls)
        loaded._start(EnginePair.load(file, trust_code, options), description, speech, cache_bytes)
        return loaded

    def _start(
        self, engines: EnginePair, description: Description, speech: SpeechDescription, cache_bytes: int
    ) -> None:
        """Set up the tokenizer, the KV cache and the scheduler around engines that were compiled or loaded."""
        self._engine = engines
        self._description = description
        ranks = Ranks()
        self._runner = ModelRunner(engines, description, ranks, int(cache_bytes))
        self._batcher = GenerationBatcher(self._runner, ranks, MAX_BATCH_TOKENS)
        self._whisper = Whisper(
            loop=RequestLoop(self._batcher),
            description=speech,
            tokenizer=Tokenizer(description),
            context_length=description.context_length,
            layout=self._runner.layout,
        )
        self._whisper.check_room(beams=1)

    def transcribe(
        self, audio: Any, language: str | None = None, timestamps: bool = True, **settings: Any
    ) -> Transcript:
        """Transcribe a recording: a file's path, a binary file or its bytes, or float samples at 16 kHz.

        Args:
            language: The spoken language's code or English name. By default it is detected.
            timestamps: Whether the model times its phrases. Without, each window of up to 30 seconds is one segment.
            settings: `task` ("translate" is into English), `word_timestamps`, `initial_prompt`,
                `condition_on_previous_text`, `num_beams`, `length_penalty`, `temperature` (a list is tried in turn),
                `best_of`, `seed`, `compression_ratio_threshold`, `logprob_threshold`, `no_speech_threshold`,
                `max_new_tokens`, `batch_size` and `request_id`.
        """
        transcription = self._prepare(language, timestamps, settings)
        segments = list(transcription.segments(audio))
        return Transcript(
            text="".join(segment.text for segment in segments),
            language=transcription.language,
            duration=transcription.duration,
            segments=segments,
        )

    def stream(
        self, audio: Any, language: str | None = None, timestamps: bool = True, **settings: Any
    ) -> Generator[Segment, None, None]:
        """Yield the segments that `transcribe` would give, as they are made. Closing it early cancels the rest."""
        return self._prepare(language, timestamps, settings).segments(audio)

    @staticmethod
    def read_audio(audio: Any, max_seconds: float | None = None) -> Samples:
        """Decode a whole recording to mono float32 samples at 16 kHz.

        Decoding stops a little after `max_seconds`, so a result that is longer than that is only the start.
        """
        if max_seconds is not None and not (isinstance(max_seconds, numbers.Real) and float(max_seconds) >= 0):
            raise OptionError(f"max_seconds should be a number of at least 0, not {max_seconds!r}.")
        parts = [np.empty(0, np.float32)]
        count = 0
        with contextlib.closing(read_blocks(audio)) as blocks:
            for block in blocks:
                parts.append(block)
                count += len(block)
                if max_seconds is not None and count > max_seconds * SAMPLE_RATE:
                    break
        return np.concatenate(parts)

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that the model knows."""
        return list(self._whisper.description.language_tokens) or ["en"]

    @property
    def usage(self) -> Usage:
        """How full the KV cache is, and how many iterations and preemptions there have been."""
        return self._batcher.usage

    def __repr__(self) -> str:
        return f"<Transcriber {core_of(self._engine).specializations.model}>"

    def _sections(self) -> Mapping[str, bytes | Section]:
        descriptions = {SPEECH: self._whisper.description.encode(), LANGUAGE: self._description.encode()}
        return {**descriptions, **self._engine.encoder_sections()}

    def _prepare(self, language: str | None, timestamps: bool, given: dict[str, Any]) -> Transcription:
        settings = SpeechSettings.parse(given | {"language": language, "timestamps": timestamps})
        self._whisper.check_room(settings.num_beams)
        return Transcription(self._whisper, settings)
