"""The metadata that transcribing adds to generation's. A saved model keeps it as JSON, in the section `speech`."""

import json
from dataclasses import dataclass

from tensorglass.program.encoding import read_checked, record
from tensorglass.program.engine_file import SPEECH, EngineFile

# The encoder has a position for every 20 ms, which is also the step between two timestamp tokens.
POSITION_SAMPLES = 320


@dataclass(frozen=True)
class SpeechDescription:
    """A Whisper checkpoint's window, its control tokens, and its rules for decoding."""

    positions: int  # The encoder's, in a window.
    end_token: int  # Text has the ids below this one.
    start_token: int
    previous_token: int  # It introduces the text that came before the window.
    no_speech_token: int
    no_timestamps_token: int  # The timestamps have the ids above this one.
    language_tokens: dict[str, int]  # By code. An English-only model has none, and no task tokens either.
    language_codes: dict[str, str]  # By the language's name in English.
    task_tokens: dict[str, int]
    suppressed_tokens: list[int]
    suppressed_first_tokens: list[int]
    latest_first_timestamp: int  # In positions.
    median_filter_width: int

    @property
    def window_samples(self) -> int:
        return self.positions * POSITION_SAMPLES

    @property
    def first_timestamp(self) -> int:
        """The token for the start of the window."""
        return self.no_timestamps_token + 1

    def encode(self) -> bytes:
        return json.dumps(_RECORD.write(self)).encode()

    @staticmethod
    def read(file: EngineFile, vocabulary: int) -> "SpeechDescription":
        """Read and validate the description in a saved transcriber, whose decoder has `vocabulary` tokens."""
        with file.reading(SPEECH):
            found: SpeechDescription = read_checked(_RECORD, json.loads(bytes(file.container.section(SPEECH))))
            if found.positions < 1 or found.median_filter_width < 1:
                raise ValueError("one of its counts is not positive")
            if not found.fits(vocabulary):
                raise ValueError("one of its tokens is not in the vocabulary")
            return found

    def fits(self, vocabulary: int) -> bool:
        """Tell whether a decoder with `vocabulary` tokens has all that are named here."""
        tokens = [self.end_token, self.start_token, self.previous_token, self.no_speech_token, self.first_timestamp]
        tokens += [*self.language_tokens.values(), *self.task_tokens.values()]
        tokens += [*self.suppressed_tokens, *self.suppressed_first_tokens]
        return all(isinstance(token, int) and 0 <= token < vocabulary for token in tokens)


# These keys are the file format.
_RECORD = record(
    SPEECH,
    SpeechDescription,
    [
        "positions",
        "end_token",
        "start_token",
        "previous_token",
        "no_speech_token",
        "no_timestamps_token",
        "language_tokens",
        "language_codes",
        "task_tokens",
        "suppressed_tokens",
        "suppressed_first_tokens",
        "latest_first_timestamp",
        "median_filter_width",
    ],
)
