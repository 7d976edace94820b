"""Time one model under Tensorglass, eager PyTorch and each installed peer, in turns."""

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

from tensorglass.cli.contenders import PEERS, missing_for, serve
from tensorglass.cli.models import ModelSpec
from tensorglass.cli.terminal import positive
from tensorglass.errors import TensorglassError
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
        help="a Hugging Face name or folder, or a file.py:function that returns (model, inputs)",
    )
    parser.add_argument("--batch", type=positive, default=1, help="for a Hugging Face model (default: 1)")
    parser.add_argument("--length", type=positive, default=128, help="tokens, for a text model (default: 128)")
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
    spec = ModelSpec(arguments.model, arguments.batch, arguments.length)
    threads = arguments.threads or available_cores()
    absent = {peer: missing for peer in arguments.peers if (missing := missing_for(peer))}
    names = ["tensorglass", "eager", *(peer for peer in arguments.peers if peer not in absent)]
    results = _race(names, spec, threads, arguments.rounds)
    results |= {peer: {"skipped": f"needs {', '.join(missing)}"} for peer, missing in absent.items()}
    if arguments.json:
        print(json.dumps({"model": spec.name, "threads": threads, "results": results}, indent=1))
    else:
        Console().print(_table(f"{spec.name}, {counted(threads, 'thread')}", results))
    return 0


def _race(names: list[str], spec: ModelSpec, threads: int, rounds: int) -> Results:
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
            process = processes[name] = context.Process(target=serve, args=(name, spec, threads, folder, theirs))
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


def _table(title: str, results: Results) -> Table:
    """Lay the results out for the terminal, with a note for each peer that failed or was skipped."""
    table = Table("", title=Text(title), box=None, caption_justify="left")
    for heading in ("Latency", "Ready in", "Error", "Tensorglass is"):
        table.add_column(heading, justify="right")
    notes = ["Error is the relative L2 distance from eager PyTorch."]
    for name, result in results.items():
        if "latency_s" in result:
            lead = "" if name == "tensorglass" else f"{result['tensorglass_lead']:.2f}x as fast"
            latency = f"{1e3 * result['latency_s']:.3f} ms"
            ready = f"{result['ready_s']:.1f} s"
            table.add_row(name, latency, ready, f"{result['error']:.1e}", lead)
        notes += [f"{name} {outcome}: {result[outcome]}" for outcome in ("failed", "skipped") if outcome in result]
    if fallbacks := results["tensorglass"]["fallbacks"]:
        notes.append(f"PyTorch ran {fallbacks} of Tensorglass's operators; engine.report names them.")
    table.caption = Text("\n".join(notes))
    return table
