"""What transcribing gives: a transcript, its segments and their words. Times are seconds into the recording."""

from dataclasses import dataclass

from tensorglass.tasks.speech import subtitles


@dataclass(frozen=True)
class Word:
    """A word, with the space before it and the punctuation around it.

    Attributes:
        probability: The mean of its tokens' probabilities.
    """

    text: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """A phrase between two of the model's timestamps, or without timestamps a whole window's text.

    Attributes:
        text: As the model wrote it, which is usually with a space first.
        tokens: The ids that the model generated, timestamps included.
        words: Empty unless `word_timestamps` was set.
        temperature: That of the attempt that was kept. This and the next three are of the segment's whole window.
        avg_logprob: The mean log-probability of the tokens.
        compression_ratio: How many times smaller zlib makes the text. It is high if the text repeats itself.
        no_speech_prob: The probability that the model gives to there being no speech.
    """

    text: str
    start: float
    end: float
    language: str
    tokens: list[int]
    words: list[Word]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    """A recording's text.

    Attributes:
        text: The segments' texts, joined.
        language: The code of the spoken language. It is None if it was to be detected and there was only silence.
        duration: The recording's length.
    """

    text: str
    language: str | None
    duration: float
    segments: list[Segment]

    def as_srt(self) -> str:
        """Format the segments as SubRip subtitles."""
        return "".join(subtitles.as_srt(self.segments))

    def as_vtt(self) -> str:
        """Format the segments as WebVTT subtitles."""
        return "".join(subtitles.as_vtt(self.segments))
