"""Cuts a recording into windows that end at pauses, holding little more than one window's samples at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorglass.tasks.speech.description import POSITION_SAMPLES
from tensorglass.tasks.speech.samples import SAMPLE_RATE, Samples

# Loudness is averaged over this many steps of 20 ms. That outlasts a consonant's closure, and so tells a pause from it.
PAUSE_STEPS = 15
# A window ends in its last third. A longer search finds a better pause, but leaves more of the encoder's input unused.
SEARCHED_FRACTION = 1 / 3
# A place with at most twice the least energy (3 dB) is as good a pause as the quietest.
PAUSE_ENERGY_RATIO = 2
# No sample of silence exceeds this, which is -70 dB of full scale and covers the dither of 16-bit sound.
SILENCE_PEAK = 3e-4


@dataclass(frozen=True)
class AudioWindow:
    """Samples that the encoder takes at once. `offset` counts the samples of the recording that come before them."""

    offset: int
    samples: Samples

    @property
    def is_silent(self) -> bool:
        return bool(np.abs(self.samples).max() <= SILENCE_PEAK)

    def seconds(self, index: int) -> float:
        """Give the time in the recording of one of the window's samples."""
        return (self.offset + index) / SAMPLE_RATE


class WindowReader:
    """A position in a recording, which reads ahead only as far as its next window needs.

    Attributes:
        offset: The number of samples before the position.
    """

    def __init__(self, blocks: Iterable[Samples], window_samples: int, offset: int = 0) -> None:
        self.offset = offset
        self._blocks = iter(blocks)
        self._window_samples = window_samples
        self._ahead: Samples = np.empty(0, np.float32)

    def peek(self) -> AudioWindow | None:
        """Give the window that starts at the position: all that is left if it fits, and otherwise up to a pause."""
        blocks = [self._ahead]
        count = len(self._ahead)
        while count <= self._window_samples and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            count += len(block)
        self._ahead = np.concatenate(blocks)
        if count > self._window_samples:
            count = find_pause(self._ahead[: self._window_samples])
        return AudioWindow(self.offset, self._ahead[:count]) if count else None

    def advance(self, count: int) -> None:
        """Move past the first `count` samples of the window that `peek` gave."""
        self._ahead = self._ahead[count:]
        self.offset += count


def find_pause(samples: Samples) -> int:
    """Give the index of the middle of the last of the quietest stretches near the end of `samples`."""
    steps = len(samples) // POSITION_SAMPLES
    first_step = steps - int(steps * SEARCHED_FRACTION)
    if steps - first_step < PAUSE_STEPS:
        return len(samples)
    searched = samples[first_step * POSITION_SAMPLES : steps * POSITION_SAMPLES].reshape(-1, POSITION_SAMPLES)
    energies = np.convolve(searched.var(axis=1, dtype=np.float64), np.ones(PAUSE_STEPS), "valid")
    quiet = np.flatnonzero(energies <= PAUSE_ENERGY_RATIO * energies.min())
    return (first_step + int(quiet[-1]) + PAUSE_STEPS // 2) * POSITION_SAMPLES
