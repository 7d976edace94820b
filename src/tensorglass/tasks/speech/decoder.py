"""Asks the model about one window: for its language, its tokens and their alignment.

Each question is a coroutine. It yields the sequences that have to run, and goes on once they have ended, so one thread
can keep several windows in the same batch.
"""

import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tensorglass.errors import NotFinite, OptionError
from tensorglass.tasks.generation.beams import BeamSearch
from tensorglass.tasks.generation.kv_cache import CacheLayout, pages_for
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.generation.source import Alignment, EncoderInput
from tensorglass.tasks.loop import RequestLoop
from tensorglass.tasks.speech.alignment import attention_map, warp
from tensorglass.tasks.speech.description import POSITION_SAMPLES, SpeechDescription
from tensorglass.tasks.speech.settings import SpeechSettings
from tensorglass.tasks.speech.token_rules import Scores, TokenRules, log_sum_exp
from tensorglass.tasks.speech.windows import AudioWindow
from tensorglass.tasks.tokenizer import Tokenizer

T = TypeVar("T")
Coroutine = Generator[list[Sequence], None, T]


@dataclass(frozen=True)
class Whisper:
    """A compiled model, as all its transcriptions share it."""

    loop: RequestLoop[Sequence]
    description: SpeechDescription
    tokenizer: Tokenizer
    context_length: int
    layout: CacheLayout

    def check_room(self, beams: int) -> None:
        """Raise `OptionError` unless the KV cache holds one window, with the longest text in each beam."""
        layout = self.layout
        window_bytes = pages_for(self.description.positions) * layout.page_bytes
        needed = window_bytes + layout.bytes_for(self.context_length, beams, 0)
        if needed > layout.budget:
            subject = "a window" if beams == 1 else f"a window with {beams} beams"
            raise OptionError(f"cache_bytes is {layout.budget:,}, and {subject} takes up to {needed:,}.")

    def text_tokens(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < self.description.end_token]

    def text_of(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(self.text_tokens(tokens))


@dataclass(frozen=True)
class Attempt:
    """A window's tokens at one temperature, without the end token, and the figures by which they are judged."""

    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class WindowDecoder:
    """Decodes one window, which is encoded only once however often it is asked about. `close` frees that."""

    def __init__(self, whisper: Whisper, settings: SpeechSettings, window: AudioWindow) -> None:
        self._whisper = whisper
        self._model = whisper.description
        self._settings = settings
        self._window = window
        padded = np.zeros(self._model.window_samples, np.float32)
        padded[: len(window.samples)] = window.samples
        self._source = EncoderInput(input=padded, length=self._model.positions, is_kept=True)

    def close(self) -> None:
        self._source.is_kept = False

    def detect_language(self) -> Coroutine[str]:
        """Give the code of the language whose token is the likeliest to follow the start token."""
        sequence = self._sequence([self._model.start_token], logits=[])
        yield [sequence]
        assert sequence.logits is not None
        logits = self._finite(sequence.logits[0])
        tokens = self._model.language_tokens
        return max(tokens, key=lambda code: logits[tokens[code]])

    def decode(self, language: str, previous: list[int]) -> Coroutine[Attempt | None]:
        """Decode at each temperature in turn until the result is good, or else give the best. None means no speech.

        `previous` are the tokens that the window is to continue.
        """
        attempts: list[Attempt] = []
        for temperature in self._settings.temperature:
            attempt = yield from self._attempt(language, previous, temperature, number=len(attempts))
            if self._has_no_speech(attempt):
                return None
            if not (self._is_repetitive(attempt) or self._is_unlikely(attempt)):
                return attempt
            attempts.append(attempt)
        return max(attempts, key=lambda x: (not self._is_repetitive(x), x.avg_logprob))

    def align(self, language: str, text_tokens: list[int], length: int) -> Coroutine[tuple[list[int], list[float]]]:
        """Give the encoder's position at which each token starts and the last one ends, and each one's probability.

        The tokens are spoken in the first `length` samples.
        """
        task = self._task_tokens(language, timestamps=False)
        alignment = Alignment()
        sequence = self._sequence(task + text_tokens, logits=[], alignment=alignment)
        yield [sequence]
        assert sequence.logits is not None and alignment.keys is not None
        # A position attends to the sound of the token that it predicts, which is the next one.
        first = len(task) - 1
        heard_positions = math.ceil(length / POSITION_SAMPLES)
        keys = alignment.keys[:, :heard_positions]
        bounds = warp(attention_map(alignment.queries, keys, self._model.median_filter_width)[first:])
        rows = (row[: self._model.end_token] for row in sequence.logits[first:-1])
        return bounds.tolist(), [_probability(row, token) for row, token in zip(rows, text_tokens, strict=True)]

    def _attempt(self, language: str, previous: list[int], temperature: float, number: int) -> Coroutine[Attempt]:
        """Decode greedily or by beam search at temperature 0, and otherwise keep the likeliest of `best_of` samples."""
        model = self._model
        settings = self._settings
        # Whisper was trained with earlier text in at most half of its context.
        room = self._whisper.context_length // 2 - 1
        context = [model.previous_token, *previous[-room:]] if previous else []
        prompt = context + self._task_tokens(language, settings.timestamps)
        processors = [TokenRules(model, len(prompt), settings.timestamps)]
        has_beams = not temperature and settings.num_beams > 1

        def candidate(seed: int) -> Sequence:
            generation = Settings(
                temperature=temperature,
                seed=seed,
                num_beams=settings.num_beams if has_beams else 1,
                length_penalty=settings.length_penalty,
            )
            return self._sequence(
                prompt,
                sampler=Sampler(generation, processors, keeps_scores=True),
                search=BeamSearch(generation, processors, renormalizes=True) if has_beams else None,
                watched_logits={len(context): None},
            )

        # The draws depend on the window's place, and so not on what else is in the batch.
        entropy = np.random.SeedSequence([settings.seed, self._window.offset, number])
        candidates = [candidate(int(seed)) for seed in entropy.generate_state(settings.best_of if temperature else 1)]
        yield candidates
        best = max(candidates, key=_mean_log_probability)
        tokens = [token for token in best.tokens[len(prompt) :] if token != model.end_token]
        text = self._whisper.text_of(tokens).strip().encode()
        first_logits = best.watched_logits[len(context)]
        assert first_logits is not None
        return Attempt(
            tokens=tokens,
            temperature=float(temperature),
            avg_logprob=_mean_log_probability(best),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=_probability(first_logits, model.no_speech_token),
        )

    def _task_tokens(self, language: str, timestamps: bool) -> list[int]:
        """List the control tokens that start a window's output."""
        model = self._model
        tokens = [model.start_token]
        if model.language_tokens:
            tokens += [model.language_tokens[language], model.task_tokens[self._settings.task]]
        if not timestamps:
            tokens.append(model.no_timestamps_token)
        return tokens

    def _sequence(self, prompt: list[int], sampler: Sampler | None = None, **fields: Any) -> Sequence:
        context_length = self._whisper.context_length
        number = self._whisper.loop.new_id()
        request_id = self._settings.request_id
        return Sequence(
            id=number if request_id is None else f"{request_id}/{number}",
            tokens=list(prompt),
            prompt_length=len(prompt),
            max_length=min(len(prompt) + (self._settings.max_new_tokens or context_length), context_length),
            stop_tokens={self._model.end_token},
            sampler=sampler or Sampler(Settings()),
            source=self._source,
            **fields,
        )

    def _finite(self, logits: Scores) -> Scores:
        if not np.isfinite(logits).all():
            seconds = self._window.seconds(0)
            raise NotFinite(f"The logits at {seconds:.1f} seconds are not finite. check_finite=True finds why.")
        return logits

    def _is_repetitive(self, attempt: Attempt) -> bool:
        threshold = self._settings.compression_ratio_threshold
        return threshold is not None and attempt.compression_ratio > threshold

    def _is_unlikely(self, attempt: Attempt) -> bool:
        threshold = self._settings.logprob_threshold
        return threshold is not None and attempt.avg_logprob < threshold

    def _has_no_speech(self, attempt: Attempt) -> bool:
        """Tell whether the model hears no speech. Text of which it is confident overrules that."""
        settings = self._settings
        if settings.no_speech_threshold is None or attempt.no_speech_prob <= settings.no_speech_threshold:
            return False
        return settings.logprob_threshold is None or self._is_unlikely(attempt)


def _mean_log_probability(sequence: Sequence) -> float:
    return float(sequence.log_probability) / sequence.generated_count


def _probability(logits: Scores, token: int) -> float:
    return float(np.exp(logits[token] - log_sum_exp(logits)))
