"""The cache's keys, in parts that people can read."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import llvmlite

from tensorglass.backends.interface import Backend
from tensorglass.compiler.cache import digest
from tensorglass.compiler.cache_folder import Key
from tensorglass.compiler.job import Job
from tensorglass.ir.graph import Graph, merged_sources
from tensorglass.program.encoding import encode
from tensorglass.program.signature import Signature
from tensorglass.system.platform import processor_name
from tensorglass.version import RELEASE


@functools.cache
def _version() -> str:
    """Identify this compiler, with a digest of its own files, since they change between releases too."""
    files = sorted(
        os.path.join(folder, name) for folder, _, names in os.walk(Path(__file__).parents[1]) for name in names
    )
    sources = [name for name in files if name.endswith(".py")] or files
    source = digest(b"".join(map(_read, sources)))[:12]
    return f"{RELEASE}+{source} with llvmlite {llvmlite.__version__}"


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # A `Path` and a buffer for each would double the time.
        return file.read()


def machine_parts(backend: Backend) -> Key:
    """Give the parts of a key that say which compiler made the code, and for what machine."""
    return {
        "target": f"{backend.name} on {sys.platform} {backend.architecture}",
        "features": ",".join(backend.features) or "none",
        "version": _version(),
    }


def program_key(model: str, graph: Graph, signature: Signature, job: Job) -> Key:
    """Make the key of a model's programs. `attributes` alone decides the graph, and other parts explain a miss."""
    options = job.options
    sources = merged_sources(graph.nodes)
    operators = dict.fromkeys((source.operator, source.module) for source in sources)
    # The other options decide how a program is run, or have had their effect on the graph by now.
    settings: dict[str, object] = {
        "threads": options.thread_count(),
        "precision": options.precision,
        "deterministic": options.deterministic,
    }
    settings["tune"] = options.tune and processor_name()
    arguments = [x for x in signature.arguments if x.shape is not None]
    return {
        "model": model,
        "graph": digest(repr(list(operators)).encode())[:12],
        "source lines": digest(repr(list(dict.fromkeys(source.location for source in sources))).encode())[:12],
        "shapes": " ".join(f"{x.name}{list(x.shape or ())}" for x in arguments),
        "dtypes": " ".join(str(x.dtype or x.foreign_dtype or "size") for x in arguments),
        "strides": "row-major in, " + " ".join(map(_order, signature.output_orders)) + " out",
        "attributes": digest(encode(graph)),
        "options": " ".join(f"{name}={value}" for name, value in settings.items()),
        **machine_parts(job.backend),
    }


def _order(axes: tuple[int, ...]) -> str:
    return "row-major" if list(axes) == sorted(axes) else f"axes{list(axes)}"


def explain_miss(key: Key, relatives: Sequence[Key]) -> str:
    """Say how `key` differs from the nearest of the keys that the same model had before."""
    if not relatives:
        return "the cache has no entry for it"

    def changes(old: Key) -> list[str]:
        changed = [name for name in key if old.get(name) != key[name]]
        # The attributes are a digest of the whole graph, so they change whenever one of these does.
        explained = {"graph", "source lines", "shapes", "dtypes", "strides"}.intersection(changed)
        return [name for name in changed if name != "attributes" or not explained]

    nearest = min(relatives, key=lambda old: len(changes(old)))
    listed = [f"{name} changed from '{nearest.get(name, '')}' to '{key[name]}'" for name in changes(nearest)]
    return ", and ".join(listed) or "its cache entry is damaged"
