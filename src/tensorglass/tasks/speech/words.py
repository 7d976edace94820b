"""Groups a phrase's tokens into words, and gives each word its time."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorglass.tasks.speech.description import POSITION_SAMPLES
from tensorglass.tasks.speech.phrases import Phrase
from tensorglass.tasks.speech.samples import Samples
from tensorglass.tasks.speech.transcript import Word
from tensorglass.tasks.speech.windows import AudioWindow

# These languages put no spaces between words, so each token that completes a character counts as a word.
UNSPACED_LANGUAGES = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})
# A word's edge is a pause where it has less than this part of the energy of its loudest 20 ms, which is -30 dB.
PAUSE_ENERGY = 1e-3
_OPENING_PUNCTUATION = ("Ps", "Pi")


@dataclass
class Spelling:
    """A word's text, and the indices of those of its tokens that are spoken: all but the punctuation around it."""

    text: str
    spoken: range


def split_into_words(tokens: list[int], decode: Callable[[Sequence[int]], str], has_spaces: bool) -> list[Spelling]:
    """Group text tokens into words, whose texts add up to that of all. Punctuation joins the word that it is beside."""
    words = [Spelling("", range(0))]
    for text, indices in _whole_characters(tokens, decode):
        is_spoken = any(character.isalnum() for character in text)
        is_opening = unicodedata.category(text[0]) in _OPENING_PUNCTUATION
        starts_word = text[0].isspace() or (not has_spaces and (is_spoken or is_opening))
        if starts_word and words[-1].spoken:
            words.append(Spelling("", range(0)))
        word = words[-1]
        word.text += text
        if is_spoken:
            word.spoken = range((word.spoken or indices).start, indices.stop)
    if not words[-1].spoken:
        rest = words.pop().text
        if not words:
            return [Spelling(rest, range(len(tokens)))]
        words[-1].text += rest
    return words


def _whole_characters(tokens: list[int], decode: Callable[[Sequence[int]], str]) -> Iterator[tuple[str, range]]:
    """Yield the shortest runs of tokens that don't end within a character's bytes, each with its text."""
    start = 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[start:end])
        if text and (end == len(tokens) or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            yield text, range(start, end)
            start = end


def time_words(
    spellings: list[Spelling],
    bounds: Sequence[int],
    probabilities: Sequence[float],
    phrase: Phrase,
    window: AudioWindow,
) -> list[Word]:
    """Make a phrase's words. Token `n` lasts from position `bounds[n]` to the next bound.

    DTW gives every moment to some token, so a word beside a pause is trimmed: to the phrase's own timestamp if that
    falls within it, and to where there is sound.
    """
    words = []
    for spelling in spellings:
        spoken = spelling.spoken
        start, end = (min(bounds[n] * POSITION_SAMPLES, len(window.samples)) for n in (spoken.start, spoken.stop))
        if spelling is spellings[0] and start < phrase.start < end:
            start = phrase.start
        if spelling is spellings[-1] and start < phrase.end < end:
            end = phrase.end
        start, end = _without_pauses(window.samples, start, end)
        probability = float(np.mean(probabilities[spoken.start : spoken.stop]))
        words.append(Word(spelling.text, window.seconds(start), window.seconds(end), probability))
    return words


def _without_pauses(samples: Samples, start: int, end: int) -> tuple[int, int]:
    """Narrow a range of samples to the part from its first sound to its last."""
    steps = (end - start) // POSITION_SAMPLES
    if not steps:
        return start, end
    energies = samples[start : start + steps * POSITION_SAMPLES].reshape(steps, -1).var(axis=1, dtype=np.float64)
    sounding = np.flatnonzero(energies >= PAUSE_ENERGY * energies.max())
    return start + int(sounding[0]) * POSITION_SAMPLES, start + (int(sounding[-1]) + 1) * POSITION_SAMPLES
