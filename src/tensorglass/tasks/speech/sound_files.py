"""Decodes a sound or video file with PyAV, and says what is wrong with one that can't be transcribed."""

import itertools
import os
from collections.abc import Iterator
from typing import Any, Literal

import av
import numpy as np

from tensorglass.errors import FileError
from tensorglass.system.files import recognise
from tensorglass.tasks.speech.samples import SAMPLE_RATE, Samples

# FFmpeg reads only the file object that it is given. No protocol has this name, so a playlist can open nothing else.
_OPEN_OPTIONS = {"protocol_whitelist": "none"}
# A codec's delay and padding make up less than this many seconds.
_SLACK_SECONDS = 0.5
# WAV and AIFF state their size after these signatures, each in its own byte order.
_SIZED_FORMATS: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"FORM": "big"}
# Some programs miscount the headers in that size.
_SLACK_BYTES = 256
# A program that writes to a pipe can't know the size, and states one that is about the largest.
_LEAST_PLACEHOLDER_SIZE = 0x7F000000
# MP3 files that were tagged or joined have these between their frames.
_TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class SoundFile:
    """A binary file object that is read as sound, from its start if it can seek. `name` is what errors call it."""

    def __init__(self, file: Any, name: str) -> None:
        self._file = file
        self._name = name
        self._can_seek = hasattr(file, "seekable") and file.seekable()
        self._decoded_seconds = 0.0
        self._last_frame_end = 0.0  # By the container's clock, which also counts gaps.

    def blocks(self) -> Iterator[Samples]:
        """Yield the main sound track's samples. Damage is reported when it is reached."""
        with self._open() as container:
            track = container.streams.best("audio") or next(iter(container.streams.audio), None)
            if track is None:
                raise self._refusal("it has no sound track")
            if track.codec_context is None:
                raise self._refusal("FFmpeg has no decoder for its sound track")
            try:
                for block in _resample(self._frames(container, track)):
                    if not np.isfinite(block).all():
                        raise self._damage("a sample is NaN or infinite")
                    self._decoded_seconds += len(block) / SAMPLE_RATE
                    yield block
            except av.FFmpegError as error:
                raise self._damage(f"FFmpeg: {error.strerror}") from None
            self._check_length(container, track)

    def _open(self) -> Any:
        start = self._checked_start() if self._can_seek else None
        source = _SeekableSource(self._file) if self._can_seek else _Source(self._file)
        try:
            return av.open(source, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore")
        except av.FFmpegError as error:
            if start is not None and (kind := recognise(start)):
                raise self._refusal(f"it is {kind}") from None
            raise self._refusal(f"it is damaged, or is no sound file (FFmpeg: {error.strerror})") from None

    def _checked_start(self) -> bytes:
        """Give the file's first bytes, and refuse one that is shorter than they say. FFmpeg would let that pass."""
        file = self._file
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(0)
        start = bytes(file.read(32))
        file.seek(0)
        if byte_order := _SIZED_FORMATS.get(start[:4]):
            stated = 8 + int.from_bytes(start[4:8], byte_order)
            if size + _SLACK_BYTES < stated < _LEAST_PLACEHOLDER_SIZE:
                raise self._refusal(f"it is damaged or cut short: it has {size:,} of its {stated:,} bytes")
        return start

    def _frames(self, container: Any, track: Any) -> Iterator[Any]:
        """Decode a track. Its last packet may be padding, and so an error counts only once another packet follows."""
        failure = None
        for packet in container.demux(track):
            if failure and packet.size:
                raise failure
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:
                if not bytes(packet).startswith(_TAG_SIGNATURES):
                    failure = error
                continue
            for frame in frames:
                self._last_frame_end = (frame.time or 0) + frame.samples / frame.sample_rate
                yield frame
        if failure and not self._decoded_seconds:
            raise failure

    def _check_length(self, container: Any, track: Any) -> None:
        """Refuse a track that is shorter than its container says, where that is no estimate from the bit rate."""
        if not self._decoded_seconds:
            raise self._refusal("its sound track has no samples")
        formats = set(container.format.name.split(","))
        stated = float((track.duration or 0) * track.time_base)
        found = self._decoded_seconds
        if "matroska" in formats and len(container.streams) == 1:
            stated = (container.duration or 0) / av.time_base
        if formats & {"matroska", "mp4"}:
            found = max(found, self._last_frame_end)
        # An MP3 has a start time if it has the header that counts its frames.
        is_exact = formats & {"flac", "ogg", "matroska", "mp4"} or ("mp3" in formats and track.start_time)
        if is_exact and found + _SLACK_SECONDS < stated:
            raise self._refusal(f"it is damaged or cut short: it has {found:.1f} of its {stated:.1f} seconds")

    def _damage(self, detail: str) -> FileError:
        return self._refusal(f"it is damaged at {self._decoded_seconds:.1f} seconds ({detail})")

    def _refusal(self, reason: str) -> FileError:
        return FileError(f"Can't transcribe {self._name}, since {reason}.")


class _Source:
    """A file without its name, so that FFmpeg tells the format from the contents alone."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def read(self, count: int) -> bytes:
        return bytes(self._file.read(count))


class _SeekableSource(_Source):
    def seek(self, offset: int, whence: int) -> int:
        """Seek, or tell FFmpeg that it can't: it may look for tags before the start of a very short file."""
        try:
            self._file.seek(offset, whence)
        except (OSError, ValueError):
            return -1
        return self.tell()

    def tell(self) -> int:
        return int(self._file.tell())


def _resample(frames: Iterator[Any]) -> Iterator[Samples]:
    """Convert frames to 16 kHz, and average their channels. The rate and the layout may change along a file."""
    for _, alike in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        for frame in itertools.chain(alike, [None]):  # None flushes the filter.
            for converted in resampler.resample(frame):
                interleaved = converted.to_ndarray().reshape(converted.samples, -1)
                yield interleaved.mean(axis=1, dtype=np.float32)
