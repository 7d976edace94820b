"""Formats segments as lines of text or as subtitles, one at a time, so that each can be shown as soon as it is made."""

import html
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol


class Cue(Protocol):
    """What a subtitle shows of a segment."""

    @property
    def text(self) -> str: ...

    @property
    def start(self) -> float: ...

    @property
    def end(self) -> float: ...


def as_text(segments: Iterable[Cue]) -> Iterator[str]:
    for segment in segments:
        yield f"{_one_line(segment)}\n"


def as_srt(segments: Iterable[Cue]) -> Iterator[str]:
    for number, segment in enumerate(segments, start=1):
        # SubRip has no escapes, and an arrow would make the line look like a cue's times.
        text = _one_line(segment).replace("-->", "\N{RIGHTWARDS ARROW}")
        yield f"{number}\n{_clock(segment.start, ',')} --> {_clock(segment.end, ',')}\n{text}\n\n"


def as_vtt(segments: Iterable[Cue]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for segment in segments:
        text = html.escape(_one_line(segment), quote=False)
        yield f"{_clock(segment.start, '.')} --> {_clock(segment.end, '.')}\n{text}\n\n"


FORMATS: dict[str, Callable[[Iterable[Cue]], Iterator[str]]] = {"text": as_text, "srt": as_srt, "vtt": as_vtt}


def _one_line(segment: Cue) -> str:
    """Give a segment's text without line breaks, since a blank line would end its cue."""
    return " ".join(segment.text.split())


def _clock(seconds: float, decimal_mark: str) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{decimal_mark}{milliseconds:03}"
