"""The `tensorglass` command."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from tensorglass.errors import TensorglassError
from tensorglass.tables import printable
from tensorglass.version import RELEASE

# Each is the module of its name, with `add_arguments` and `run`. Only the one that is asked for is imported.
COMMANDS = {
    "compile": "compile a model into an engine file",
    "run": "run an engine or an ONNX model on arrays from files",
    "export": "turn an engine file into a library for C, Go or Rust",
    "generate": "stream a language model's answer to a prompt",
    "embed": "turn each line of a file into a vector",
    "transcribe": "turn a recording into text or subtitles",
    "serve": "serve models over HTTP, to OpenAI's clients and to Triton's",
    "perplexity": "measure what a lower precision costs a language model on your text",
    "inspect": "describe and check an engine file or an ONNX model",
    "compare": "find the first tensor at which two dumps, or a model and its ONNX reference, differ",
    "profile": "show where the time goes",
    "bench": "time a model against PyTorch, ONNX Runtime and the other installed peers",
    "cache": "list or clear the compile cache",
    "doctor": "check this machine and this installation",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, printable(f"{self.prog}: {message}. See {self.prog} --help.\n"))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status. Our own errors become one line on standard error."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="tensorglass", description="A glass-box inference compiler and runtime.")
    parser.add_argument("--version", action="version", version=f"tensorglass {RELEASE}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND", dest="command")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).command
    command = importlib.import_module(f"tensorglass.cli.{name}")
    own = _Parser(prog=f"tensorglass {name}", description=command.__doc__)
    command.add_arguments(own)
    arguments = own.parse_intermixed_args(words[1:])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = command.run(arguments)
        sys.stdout.flush()
    except (TensorglassError, MemoryError) as error:
        print(f"tensorglass: {_one_line(error) or 'There is not enough memory.'}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As under `| head`.
        _discard_output()
        return 141
    except OSError as error:  # As when standard output goes to a full disk.
        subject = f"'{error.filename}': " if error.filename else ""
        print(f"tensorglass: {_one_line(f'{subject}{error.strerror or error}')}.", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _discard_output() -> None:
    """Point standard output at nothing, so that Python's last flush does not fail once more."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _one_line(message: object) -> str:
    """Join a message's lines into one that is safe to print."""
    lines = [line.strip() for line in str(message).splitlines() if line.strip()]
    ended = [line if line.endswith((".", ":")) else f"{line};" for line in lines[:-1]]
    return printable(" ".join([*ended, *lines[-1:]]))


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"tensorglass: warning: {_one_line(message)}", file=sys.stderr)
