"""Profile an engine or an ONNX model, show a saved profile or a PyTorch trace, or compare two profiles."""

import argparse
import dataclasses
import os
import time

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.cli.arrays import gather_inputs
from tensorglass.cli.engines import add_engine_arguments, call_flat, made_up_inputs, open_engine
from tensorglass.cli.terminal import Stage, add_json_flag, positive, progress, show
from tensorglass.errors import OptionError
from tensorglass.profiler.profile import Profile, trace_of
from tensorglass.profiler.rows import GROUPINGS
from tensorglass.profiler.tables import changes

_TRACES = (".json", ".gz", ".pb")
# Without --calls, it runs for about this long, but at most so many times.
SECONDS = 1.0
MAX_CALLS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser, "an engine file, a .onnx model, or a .json, .json.gz or .xplane.pb profile")
    parser.add_argument("--diff", action="store_true", help="compare two profiles: the earlier, then the later")
    parser.add_argument("--by", choices=GROUPINGS, help="(default: kernel, or module with --diff)")
    parser.add_argument("--depth", type=positive, help="cut module paths and scopes to so many levels")
    parser.add_argument("--rows", type=positive, default=20, help="(default: 20)")
    parser.add_argument("--calls", type=positive, help="(default: as many as take a second)")
    parser.add_argument("-o", "--output", metavar="PATH", help="save it as .json, .json.gz, .xplane.pb or a log folder")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.diff:
        return _diff(arguments)
    is_saved = arguments.engine.endswith(_TRACES) or os.path.isdir(arguments.engine)
    by = arguments.by or "kernel"
    if is_saved and arguments.inputs:
        raise OptionError("A saved profile takes no inputs. To compare two, add --diff.")
    with progress() as stage:
        stage(f"Opening {arguments.engine}")
        profile = tg.load_profile(arguments.engine) if is_saved else _record(arguments, stage)
        stage("Adding up")
        trace = trace_of(profile)
        rows = profile.rows(by, arguments.depth)
        saved = str(profile.save(arguments.output)) if arguments.output else None
    facts = {"rows": [*map(dataclasses.asdict, rows)], "dropped": trace.dropped, "warnings": trace.warnings()}
    lines = [f"Saved {saved}."] if saved else []
    lines.append(profile.table(by, arguments.depth, arguments.rows))
    show(arguments, facts | {"roofline": trace.roofline, "file": saved}, lines)
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    """Print what changed between two saved profiles."""
    if len(arguments.inputs) != 1 or arguments.output or arguments.threads or arguments.calls:
        raise OptionError("--diff takes two saved profiles, and runs and saves nothing.")
    profiles = [tg.load_profile(path) for path in (arguments.engine, *arguments.inputs)]
    by = arguments.by or ("module" if all(len(x.rows("module")) > 1 for x in profiles) else "kernel")
    before, after = ((trace_of(x), x.rows(by, arguments.depth)) for x in profiles)
    rows = [dict(zip(("name", "before", "after"), change, strict=True)) for change in changes(before, after)]
    show(arguments, {"rows": rows}, [profiles[0].diff(profiles[1], by, arguments.depth, arguments.rows)])
    return 0


def _record(arguments: argparse.Namespace, stage: Stage) -> Profile:
    """Profile an engine over a number of calls, on the given inputs or on made-up ones."""
    engine = open_engine(arguments)
    inputs = (
        gather_inputs(arguments.inputs, core_of(engine).parameters.paths())
        if arguments.inputs
        else made_up_inputs(engine)
    )
    stage("Running")
    call_flat(engine, inputs)  # The first call pays for page faults.
    start = time.perf_counter()
    with tg.profile() as profile:
        for _ in range(arguments.calls or MAX_CALLS):
            call_flat(engine, inputs)
            if not arguments.calls and time.perf_counter() - start > SECONDS:
                break
    if not arguments.inputs and inputs:
        trace_of(profile).notes.append(f"The inputs were made up, with the shapes {[list(x.shape) for x in inputs]}.")
    return profile
