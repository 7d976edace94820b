"""Transcribe or translate a recording with Whisper, as text, subtitles or JSON."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, get_args

from tensorglass.cli.tasks import open_task
from tensorglass.cli.terminal import Stage, check_output, positive, progress, without_controls
from tensorglass.errors import OptionError
from tensorglass.ir.operators import Precision
from tensorglass.system.files import atomic_write
from tensorglass.tasks.speech.audio import read_blocks
from tensorglass.tasks.speech.settings import TASKS, SpeechSettings
from tensorglass.tasks.speech.subtitles import FORMATS
from tensorglass.tasks.speech.transcriber import Transcriber
from tensorglass.tasks.speech.transcript import Segment

_FORMATS = (*FORMATS, "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a saved transcriber")
    parser.add_argument("audio", metavar="FILE", help="a sound or video file; - reads it")
    parser.add_argument("-o", "--output", metavar="FILE", help="write this file, and not to standard output")
    parser.add_argument("--format", choices=_FORMATS, help="(default: by the output's extension, or else text)")
    parser.add_argument("--language", help="the spoken language's code or name (default: detect it)")
    parser.add_argument("--task", choices=TASKS, help="translate is into English (default: transcribe)")
    parser.add_argument("--word-timestamps", action="store_true", help="time each word, and so each segment better")
    parser.add_argument("--no-timestamps", dest="timestamps", action="store_false", help="one segment for each window")
    parser.add_argument("--initial-prompt", metavar="TEXT", help="text whose spelling and style to follow")
    parser.add_argument(
        "--condition-on-previous-text", action="store_true", help="prompt each window with the text before it"
    )
    parser.add_argument("--num-beams", type=positive, help="(default: 1, which is greedy)")
    parser.add_argument(
        "--temperature", type=float, action="append", help="repeat it for each fallback (default: 0 to 1, by 0.2)"
    )
    parser.add_argument("--seed", type=int, help="(default: 0)")
    parser.add_argument("--batch-size", type=positive, help="the windows that are decoded together (default: 4)")
    parser.add_argument("--precision", choices=get_args(Precision), help="(default: float32)")
    parser.add_argument("--threads", type=positive, help="(default: the cores available)")
    parser.add_argument("--save", metavar="FILE", help="also save the compiled model, which then needs no PyTorch")
    parser.add_argument("--no-trust-code", action="store_true", help="compile a saved model's graph again")


def run(arguments: argparse.Namespace) -> int:
    settings = _given(arguments, [field.name for field in dataclasses.fields(SpeechSettings)])
    # So that these mistakes are found before the model is compiled.
    SpeechSettings.parse(settings)
    _check_files(arguments)
    audio = sys.stdin.buffer if arguments.audio == "-" else arguments.audio
    form = arguments.format or _format_by_extension(arguments.output)

    if arguments.output is None:
        with progress() as stage:
            transcriber = _open(arguments, stage)
        for piece in _formatted(transcriber, audio, settings, form, stage=lambda _: None):
            print(without_controls(piece), end="", flush=True)
    else:
        with atomic_write(arguments.output) as file, progress() as stage:
            transcriber = _open(arguments, stage)
            stage(f"Transcribing {arguments.audio}")
            file.writelines(piece.encode() for piece in _formatted(transcriber, audio, settings, form, stage))
    return 0


def _given(arguments: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _check_files(arguments: argparse.Namespace) -> None:
    """Read the start of the recording, unless it is a pipe, and refuse an output that would replace an input."""
    is_pipe = arguments.audio == "-" or (os.path.exists(arguments.audio) and not os.path.isfile(arguments.audio))
    if not is_pipe or os.path.isdir(arguments.audio):
        with contextlib.closing(read_blocks(arguments.audio)) as blocks:
            next(blocks)
    inputs = {os.path.realpath(path) for path in (arguments.audio, arguments.model)}
    for output in filter(None, (arguments.output, arguments.save)):
        if os.path.realpath(output) in inputs:
            raise OptionError(f"'{output}' is an input, and would be overwritten.")
        check_output(output)
    if arguments.output and arguments.save and os.path.realpath(arguments.output) == os.path.realpath(arguments.save):
        raise OptionError(f"'{arguments.save}' can't hold both the transcript and the model.")


def _format_by_extension(path: str | None) -> str:
    extension = os.path.splitext(path or "")[1].removeprefix(".").lower()
    return extension if extension in _FORMATS else "text"


def _open(arguments: argparse.Namespace, stage: Stage) -> Transcriber:
    """Load a saved transcriber, or compile one by name."""
    stage(f"Preparing {arguments.model}")
    options = _given(arguments, ["precision", "threads"])
    if os.path.isfile(arguments.model) or arguments.model.endswith(".tg"):
        transcriber = Transcriber.load(arguments.model, not arguments.no_trust_code, **options)
    else:
        transcriber = open_task("transcribe", arguments.model, **options)
    if arguments.save:
        transcriber.save(arguments.save)
    return transcriber


def _formatted(
    transcriber: Transcriber, audio: Any, settings: dict[str, Any], form: str, stage: Stage
) -> Iterator[str]:
    """Give the output in pieces. All formats but JSON have one for each segment, as soon as that is made."""
    if form == "json":
        transcript = transcriber.transcribe(audio, **settings)
        return iter([json.dumps(dataclasses.asdict(transcript), indent=1), "\n"])

    def reported(segment: Segment) -> Segment:
        stage(f"Transcribed {segment.end:,.0f} seconds")
        return segment

    return FORMATS[form](map(reported, transcriber.stream(audio, **settings)))
