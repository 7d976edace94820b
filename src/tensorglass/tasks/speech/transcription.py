"""Transcribes one recording: cuts it into stretches, has several decoded in one batch, and gives segments in order."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.speech.audio import read_blocks
from tensorglass.tasks.speech.decoder import Attempt, Coroutine, Whisper, WindowDecoder
from tensorglass.tasks.speech.phrases import Phrase, split_at_timestamps
from tensorglass.tasks.speech.samples import SAMPLE_RATE
from tensorglass.tasks.speech.settings import SpeechSettings
from tensorglass.tasks.speech.transcript import Segment
from tensorglass.tasks.speech.windows import AudioWindow, WindowReader
from tensorglass.tasks.speech.words import UNSPACED_LANGUAGES, split_into_words, time_words

# Text that was sampled above this temperature is too doubtful to be the next window's prompt.
MAX_PROMPT_TEMPERATURE = 0.5


class _Stretch:
    """A part of the recording whose windows are decoded one after another, and independently of all other parts.

    Attributes:
        segments: Those that are ready, and have not been passed on.
        awaited: The sequences that its coroutine waits for.
    """

    def __init__(self, start: Callable[[deque[Segment]], Coroutine[None]]) -> None:
        self.segments: deque[Segment] = deque()
        self.awaited: list[Sequence] = []
        self.has_ended = False
        self.coroutine = start(self.segments)

    @property
    def can_resume(self) -> bool:
        return not self.has_ended and all(sequence.finish_reason for sequence in self.awaited)

    def resume(self) -> None:
        """Run the coroutine until it has new sequences to wait for, or raise the error of one that has failed."""
        for sequence in self.awaited:
            if sequence.error:
                raise sequence.error
        self.awaited = next(self.coroutine, [])
        self.has_ended = not self.awaited


class Transcription:
    """The work on one recording.

    Attributes:
        language: The spoken language, once it is known.
        duration: The recording's length in seconds, once all segments have been given.
    """

    def __init__(self, whisper: Whisper, settings: SpeechSettings) -> None:
        self.language = settings.language_for(whisper.description)
        self.duration = 0.0
        self._whisper = whisper
        self._settings = settings
        prompt = (settings.initial_prompt or "").strip()
        self._initial_tokens = whisper.tokenizer.encode_plain(f" {prompt}") if prompt else []

    def segments(self, audio: Any) -> Generator[Segment, None, None]:
        """Yield the recording's segments in order. The model runs only while the caller waits for the next one."""
        loop = self._whisper.loop
        active: deque[_Stretch] = deque()
        with contextlib.closing(read_blocks(audio)) as blocks:
            reader = WindowReader(blocks, self._whisper.description.window_samples)
            waiting = self._stretches(reader)
            try:
                while self._admit(waiting, active):
                    for stretch in active:
                        if stretch.can_resume:
                            stretch.resume()
                            loop.submit(*stretch.awaited)
                    first = active[0]
                    while first.segments:
                        yield first.segments.popleft()
                    if first.has_ended:
                        active.popleft()
                    elif pending := [sequence for sequence in first.awaited if not sequence.finish_reason]:
                        loop.wait(pending[0], lambda: any(stretch.can_resume for stretch in active))
            finally:
                for stretch in active:
                    stretch.coroutine.close()
                loop.cancel(*(sequence for stretch in active for sequence in stretch.awaited))
                loop.release()
        self.duration = reader.offset / SAMPLE_RATE

    def _admit(self, waiting: Iterator[_Stretch], active: deque[_Stretch]) -> bool:
        """Fill the batch, and tell whether there is work left. Until the language is known, it holds one stretch."""
        capacity = 1 if self.language is None else self._settings.batch_size
        while len(active) < capacity and (stretch := next(waiting, None)):
            active.append(stretch)
        return bool(active)

    def _stretches(self, reader: WindowReader) -> Iterator[_Stretch]:
        """Make each window a stretch of its own, unless each needs the text of the one before."""
        if self._settings.condition_on_previous_text:
            yield _Stretch(functools.partial(self._transcribe, reader))
            return
        while window := reader.peek():
            reader.advance(len(window.samples))
            own_reader = WindowReader([window.samples], self._whisper.description.window_samples, window.offset)
            yield _Stretch(functools.partial(self._transcribe, own_reader))

    def _transcribe(self, reader: WindowReader, segments: deque[Segment]) -> Coroutine[None]:
        """Decode all that `reader` has, and append it to `segments`. A window starts where the last one's text ends."""
        settings = self._settings
        previous = self._initial_tokens
        while window := reader.peek():
            made: list[Segment] = []
            covered = len(window.samples)
            # Given nothing at all, the model makes up a word, and is confident of it.
            if not window.is_silent or settings.no_speech_threshold is None:
                with contextlib.closing(WindowDecoder(self._whisper, settings, window)) as decoder:
                    made, covered = yield from self._transcribe_window(decoder, window, previous)
            reader.advance(covered)
            segments += made
            if made and settings.condition_on_previous_text:
                history = previous + [token for segment in made for token in segment.tokens]
                is_trusted = made[0].temperature <= MAX_PROMPT_TEMPERATURE
                previous = history[-self._whisper.context_length :] if is_trusted else []

    def _transcribe_window(
        self, decoder: WindowDecoder, window: AudioWindow, previous: list[int]
    ) -> Coroutine[tuple[list[Segment], int]]:
        """Give a window's segments, and the number of its samples that they account for."""
        whisper = self._whisper
        length = len(window.samples)
        language = self.language or (yield from decoder.detect_language())
        attempt = yield from decoder.decode(language, previous)
        if attempt is None:  # So the language is not taken from noise or music.
            return [], length
        self.language = language

        if self._settings.timestamps:
            phrases, covered = split_at_timestamps(attempt.tokens, whisper.description.first_timestamp, length)
        else:
            phrases = [Phrase(attempt.tokens, 0, length)]
            covered = length
        phrases = [phrase for phrase in phrases if whisper.text_of(phrase.tokens).strip()]
        segments = [self._segment(phrase, attempt, window, language) for phrase in phrases]
        if self._settings.word_timestamps and phrases:
            # What the next window will hear again is none of these phrases' sound.
            heard = replace(window, samples=window.samples[:covered])
            segments = yield from self._with_words(decoder, heard, phrases, segments)
        return segments, covered

    def _segment(self, phrase: Phrase, attempt: Attempt, window: AudioWindow, language: str) -> Segment:
        return Segment(
            text=self._whisper.text_of(phrase.tokens),
            start=window.seconds(phrase.start),
            end=window.seconds(phrase.end),
            language=language,
            tokens=phrase.tokens,
            words=[],
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=attempt.no_speech_prob,
        )

    def _with_words(
        self, decoder: WindowDecoder, window: AudioWindow, phrases: list[Phrase], segments: list[Segment]
    ) -> Coroutine[list[Segment]]:
        """Give each segment its words, and the bounds of those, which are finer than the model's timestamps."""
        whisper = self._whisper
        language = segments[0].language
        has_spaces = self._settings.task == "translate" or language not in UNSPACED_LANGUAGES
        texts = [whisper.text_tokens(phrase.tokens) for phrase in phrases]
        all_tokens = [token for text in texts for token in text]
        bounds, probabilities = yield from decoder.align(language, all_tokens, len(window.samples))
        timed = []
        first = 0
        for segment, phrase, text in zip(segments, phrases, texts, strict=True):
            spellings = split_into_words(text, whisper.tokenizer.decode, has_spaces)
            words = time_words(spellings, bounds[first:], probabilities[first:], phrase, window)
            timed.append(replace(segment, start=words[0].start, end=words[-1].end, words=words))
            first += len(text)
        return timed
