"""Time a PyTorch model or an ONNX file under Tensorglass and each installed peer, in turns."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensorglass.cli.contenders import PEERS, PyTorchEntry, RaceEntry, missing_for, serve
from tensorglass.cli.engines import is_onnx
from tensorglass.cli.models import ModelSpec
from tensorglass.cli.onnx_contenders import ONNX_PEERS, OnnxEntry, feed_for, missing_for_onnx, relative_error
from tensorglass.cli.terminal import positive
from tensorglass.errors import OptionError, TensorglassError
from tensorglass.system.cores import available_cores
from tensorglass.tables import counted

# Long enough for the previous contender's spinning threads to go to sleep.
SETTLE_SECONDS = 0.25
# A contender that is killed before it has cleaned up makes Python warn of leaks.
EXIT_SECONDS = 5

Results = dict[str, dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or folder, a file.py:function that returns (model, inputs), or a .onnx model",
    )
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help="for a .onnx model, as for run (default: made up)")
    parser.add_argument("--batch", type=positive, default=1, help="for made-up inputs (default: 1)")
    parser.add_argument("--length", type=positive, default=128, help="tokens, or any other dynamic axis (default: 128)")
    parser.add_argument("--threads", type=positive, help="for every contender (default: the cores available)")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each contender takes (default: 5)")
    parser.add_argument(
        "--peers", type=_peers, default=PEERS, help=f"some of {','.join(PEERS)}, or none (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def _peers(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip() not in ("", "none")))
    if unknown := [name for name in names if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is not one of {', '.join(PEERS)}")
    return names


def run(arguments: argparse.Namespace) -> int:
    threads = arguments.threads or available_cores()
    race = _race_onnx if is_onnx(arguments.model) else _race_pytorch
    results, notes = race(arguments, threads)
    if arguments.json:
        print(json.dumps({"model": arguments.model, "threads": threads, "results": results}, indent=1))
    else:
        Console().print(_table(f"{arguments.model}, {counted(threads, 'thread')}", results, notes))
    return 0


def _race_pytorch(arguments: argparse.Namespace, threads: int) -> tuple[Results, list[str]]:
    """Race a PyTorch model. Gives the results, and notes on how to read them."""
    if arguments.inputs:
        raise OptionError("Input files are for ONNX models. Give others their inputs in a file.py:function.")
    entry = PyTorchEntry(ModelSpec(arguments.model, arguments.batch, arguments.length))
    lacking = {"eager": [], **{peer: missing_for(peer) for peer in arguments.peers}}
    results = _race_installed(lacking, entry, threads, arguments.rounds)
    return results, ["Error is the relative L2 distance from eager PyTorch."]


def _race_onnx(arguments: argparse.Namespace, threads: int) -> tuple[Results, list[str]]:
    """Race an ONNX file. Errors are measured from the first peer that ran it, or else from Tensorglass."""
    feed = feed_for(arguments.model, arguments.inputs, arguments.batch, arguments.length)
    lacking = {peer: missing_for_onnx(peer) for peer in ONNX_PEERS if peer in arguments.peers}
    made_up = f"The inputs were made up, with the shapes {[list(x.shape) for x in feed.values()]}."
    notes = [made_up] if feed and not arguments.inputs else []
    try:
        results = _race_installed(lacking, OnnxEntry(arguments.model, feed), threads, arguments.rounds)
    except TensorglassError as error:
        advice = f" {made_up} Give real ones in a .npz file after the model." if notes else ""
        raise TensorglassError(f"{error}{advice}") from None
    outputs = {name: result.pop("outputs") for name, result in results.items() if "outputs" in result}
    reference = next(name for name in (*ONNX_PEERS, "tensorglass") if name in outputs)
    for name, actual in outputs.items():
        results[name]["error"] = relative_error(actual, outputs[reference])
    return results, [f"Error is the relative L2 distance from {reference}.", *notes]


def _race_installed(lacking: dict[str, list[str]], entry: RaceEntry, threads: int, rounds: int) -> Results:
    """Race Tensorglass and each peer that lacks nothing. The others are listed as skipped."""
    names = ["tensorglass", *(peer for peer, missing in lacking.items() if not missing)]
    skipped = {peer: {"skipped": f"needs {', '.join(missing)}"} for peer, missing in lacking.items() if missing}
    return _race(names, entry, threads, rounds) | skipped


def _race(names: list[str], entry: RaceEntry, threads: int, rounds: int) -> Results:
    """Start a process for each contender, have them take timed turns, and give the results of each."""
    context = multiprocessing.get_context("spawn")
    results: Results = {}
    pipes: dict[str, Connection] = {}
    processes: dict[str, Any] = {}
    with ExitStack() as stack:
        progress = stack.enter_context(Console(stderr=True).status(""))
        for name in names:
            progress.update(f"Getting {name} ready")
            pipes[name], theirs = context.Pipe()
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            process = processes[name] = context.Process(target=serve, args=(name, entry, threads, folder, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            results[name] = _receive(name, pipes[name])
        turns: dict[str, list[float]] = {name: [] for name in names}
        for number in range(rounds):
            progress.update(f"Round {number + 1} of {rounds}")
            for name in (name for name in names if "failed" not in results[name]):
                time.sleep(SETTLE_SECONDS)
                pipes[name].send(True)
                if isinstance(turn := _receive(name, pipes[name]), float):
                    turns[name].append(turn)
                else:
                    results[name] = turn
        for name in (name for name in names if "failed" not in results[name]):
            pipes[name].send(False)
            processes[name].join(EXIT_SECONDS)
    for name in (name for name in names if "failed" not in results[name]):
        ratios = (theirs / ours for theirs, ours in zip(turns[name], turns["tensorglass"], strict=True))
        results[name] |= {"latency_s": statistics.median(turns[name]), "tensorglass_lead": statistics.median(ratios)}
    return results


def _receive(name: str, pipe: Connection) -> Any:
    """Read a contender's next message. A peer's failure is a result, but Tensorglass's own ends the command."""
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        message = {"failed": f"The {name} process died."}
    if name == "tensorglass" and isinstance(message, dict) and "failed" in message:
        raise TensorglassError(message["failed"])
    return message


def _table(title: str, results: Results, notes: list[str]) -> Table:
    """Lay the results out for the terminal, with a note for each peer that failed or was skipped."""
    table = Table("", title=Text(title), box=None, caption_justify="left")
    for heading in ("Latency", "Ready in", "Error", "Tensorglass is"):
        table.add_column(heading, justify="right")
    notes = [*notes]
    for name, result in results.items():
        if "latency_s" in result:
            lead = "" if name == "tensorglass" else f"{result['tensorglass_lead']:.2f}x as fast"
            latency = f"{1e3 * result['latency_s']:.3f} ms"
            ready = f"{result['ready_s']:.1f} s"
            table.add_row(name, latency, ready, f"{result['error']:.1e}", lead)
        notes += [f"{name} {outcome}: {result[outcome]}" for outcome in ("failed", "skipped") if outcome in result]
    if fallbacks := results["tensorglass"].get("fallbacks"):
        notes.append(f"PyTorch ran {fallbacks} of Tensorglass's operators; engine.report names them.")
    table.caption = Text("\n".join(notes))
    return table
