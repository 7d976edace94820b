"""Lists all that users' programs may rely on. Running it writes the snapshot that a test holds the package to."""

import argparse
import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import tensorglass as tg
from tensorglass import server
from tensorglass.api.engine import Bytes
from tensorglass.cli.main import COMMANDS
from tensorglass.debug.comparison import Comparison, Difference, Layer
from tensorglass.debug.iteration import Iteration, Statistics
from tensorglass.debug.recording import Recording
from tensorglass.engine.core import TensorInfo
from tensorglass.engine.report import Fallback, Kernel, Report
from tensorglass.events.events import Event, Kind
from tensorglass.options import Options
from tensorglass.profiler.profile import Profile
from tensorglass.profiler.rows import Row
from tensorglass.tasks.embedding.request import EncoderRequest
from tensorglass.tasks.generation.answer import Answer, Logprob, ToolCall
from tensorglass.tasks.generation.request import Request
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.generation.usage import Queue, Usage
from tensorglass.tasks.speech.settings import SpeechSettings

SNAPSHOT = Path(__file__).parents[1] / "tests/fixtures/public-interface.txt"
MODULES = {
    "tg": tg,
    "tg.memory": tg.memory,
    "tg.onnx": tg.onnx,
    "tg.onnx.backend": tg.onnx.backend,
    "tg.server": server,
}
# Users get these from the package, and never construct them.
RESULTS = (
    *(Bytes, TensorInfo, Report, Kernel, Fallback),
    *(Comparison, Layer, Difference, Recording, Iteration, Statistics),
    *(Profile, Row, Event, Kind),
    *(Request, EncoderRequest, Usage, Queue, Answer, Logprob, ToolCall),
)


def describe():
    """Give a line for each public name, keyword option and command-line argument."""
    lines = []
    for prefix, module in MODULES.items():
        for name in module.__all__:
            lines += describe_name(f"{prefix}.{name}", getattr(module, name))
    for cls in RESULTS:
        lines += describe_members(cls.__name__, cls)
    for label, options in ("option", Options), ("generation setting", Settings), ("speech setting", SpeechSettings):
        lines += [f"{label} {field.name}{default_of(field)}" for field in dataclasses.fields(options)]
    for command in COMMANDS:
        lines += describe_command(command)
    return sorted(lines)


def describe_name(name, value):
    if inspect.ismodule(value):
        return [name]
    if not inspect.isclass(value):
        return [name + parameters_of(value)]
    if issubclass(value, BaseException):
        return [f"{name} is a {base.__name__}" for base in value.__bases__]
    constructor = "" if value is tg.Engine or issubclass(value, enum.Enum) else parameters_of(value)
    return [name + constructor, *describe_members(name, value)]


def describe_members(name, cls):
    if issubclass(cls, enum.Enum):
        return [f"{name}.{member.name} = {member.value!r}" for member in cls]
    own = [base for base in cls.__mro__ if base.__module__.startswith("tensorglass")]
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    public = [member for member in members if not member.startswith("_") or member == "__call__"]
    return [f"{name}.{member}{parameters_of(getattr(cls, member, None))}" for member in public]


def parameters_of(function):
    """Format a function's parameters with their kinds and defaults. Annotations are no part of the promise."""
    if not callable(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def default_of(field):
    return "" if field.default is dataclasses.MISSING else f"={field.default!r}"


def describe_command(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"tensorglass.cli.{command}").add_arguments(parser)
    lines = [f"tensorglass {command}"]
    positions = iter(range(len(parser._actions)))
    for action in parser._actions:
        choices = f" among {sorted(action.choices)}" if action.choices else ""
        for name in action.option_strings or [f"argument {next(positions)}"]:
            lines.append(f"tensorglass {command} {name} nargs={action.nargs} default={action.default!r}{choices}")
    return lines


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(describe()) + "\n")
