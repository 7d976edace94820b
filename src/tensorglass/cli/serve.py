"""Serve models over HTTP, to OpenAI's clients and to Triton's."""

import argparse
import atexit
import dataclasses
import gc
import ipaddress
import logging
import os
import re
from pathlib import Path
from typing import Any, get_args

import tensorglass as tg
from tensorglass.cli.engines import is_onnx
from tensorglass.cli.tasks import TASKS, detect_task, open_task
from tensorglass.cli.terminal import positive, progress
from tensorglass.engine.files import open_file
from tensorglass.errors import OptionError, UnsupportedSystem
from tensorglass.ir.operators import Precision
from tensorglass.program.engine_file import LANGUAGE
from tensorglass.server.limits import ServerLimits

API_KEY_VARIABLE = "TENSORGLASS_API_KEY"

logger = logging.getLogger("tensorglass.server")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="+", help="a Hugging Face name or folder, a saved or .onnx file, or NAME=that"
    )
    parser.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1, which only this machine can reach)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes any that is free (default: 8000)")
    parser.add_argument("--api-key", metavar="KEY", help=f"guards all but /health (default: ${API_KEY_VARIABLE})")
    parser.add_argument("--glass-box", action="store_true", help="let requests ask for their tensors, and for profiles")
    parser.add_argument(
        "--drain-seconds", type=positive, default=600, help="the longest wait on SIGTERM (default: 600)"
    )
    models = parser.add_argument_group("models")
    models.add_argument("--task", choices=list(TASKS), help="of those from Hugging Face (default: detected)")
    models.add_argument("--precision", choices=get_args(Precision), default="float32", help="of those not yet saved")
    models.add_argument("--cache-bytes", type=positive, help="for each one's keys and values (default: 1 GiB)")
    models.add_argument("--threads", type=positive, help="(default: the cores available)")
    models.add_argument("--no-trust-code", action="store_true", help="compile a saved model's graph again")
    limits = parser.add_argument_group("limits")
    for limit in dataclasses.fields(ServerLimits):
        meaning = f"{limit.metadata['meaning']} (default: {limit.default})"
        flag = f"--{limit.name.replace('_', '-')}"
        limits.add_argument(flag, type=positive, default=limit.default, metavar="N", help=meaning)


def run(arguments: argparse.Namespace) -> int:
    try:
        from tensorglass.server import app, running
    except ModuleNotFoundError as error:
        raise UnsupportedSystem(
            f"Serving needs the package {error.name}. Install Tensorglass's extra 'serve'."
        ) from None
    # Whatever can be wrong with the command is found before any model is compiled.
    api_key = os.environ.get(API_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    app.check_api_key(api_key)
    limits = ServerLimits(**{x.name: getattr(arguments, x.name) for x in dataclasses.fields(ServerLimits)})
    sources = _sources_by_name(arguments.models)
    with running.bind(arguments.host, arguments.port) as listener:
        models = {}
        with progress() as stage:
            for name, source in sources.items():
                stage(f"Preparing {source}")
                models[name] = _open(source, arguments)
        application = app.create_app(models, api_key=api_key, glass_box=arguments.glass_box, limits=limits)
        server = running.make_server(application, arguments.drain_seconds)
        running.stop_on_sigterm(server)
        # A full collection would walk all that compiling left behind, and hold up every request meanwhile.
        gc.collect()
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or else extension modules, such as Triton's, report their objects as leaked.

        _start_log()
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("There is no API key, so anyone who can reach this address can use the models.")
        listener.listen()
        logger.info("Serving %s at %s", ", ".join(models), running.url_of(listener))
        server.run([listener])
    return 0


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"'{text}' is not a port from 0 to 65535")
    return int(text)


def _is_file(source: str) -> bool:
    return os.path.isfile(source) or source.endswith(".tg") or is_onnx(source)


def _sources_by_name(given: list[str]) -> dict[str, str]:
    """Name each model: as the command says, or by its file's stem or its folder's name, or as Hugging Face does."""
    sources = {}
    for source in given:
        name = source
        if not os.path.exists(source) and (named := re.fullmatch(r"([^=]+)=(.+)", source)):
            name, source = named.groups()
        elif _is_file(source):
            name = Path(source).stem
        elif os.path.isdir(source):
            name = Path(os.path.abspath(source)).name
        if name in sources:
            raise OptionError(f"Two models would be named '{name}'. Give each its own, as NAME={source}.")
        sources[name] = source
    return sources


def _open(source: str, arguments: argparse.Namespace) -> Any:
    """Load a saved file, or compile an ONNX file or a Hugging Face model."""
    if is_onnx(source):
        return tg.compile(source, precision=arguments.precision, threads=arguments.threads)
    if _is_file(source):
        has_cache = LANGUAGE in open_file(source).container.sections
        return tg.load(source, not arguments.no_trust_code, **_options(arguments, has_cache))
    task = arguments.task or detect_task(source)
    return open_task(task, source, arguments.precision, **_options(arguments, task in ("generate", "transcribe")))


def _options(arguments: argparse.Namespace, has_cache: bool) -> dict[str, Any]:
    options = {"threads": arguments.threads}
    if has_cache and arguments.cache_bytes:
        options["cache_bytes"] = arguments.cache_bytes
    return options


def _start_log() -> None:
    """Send the server's lines and uvicorn's to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for each in logger, logging.getLogger("uvicorn"):
        each.addHandler(handler)
        each.setLevel(logging.INFO)
        each.propagate = False
