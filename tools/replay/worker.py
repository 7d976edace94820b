"""Compiles builds with the Tensorglass that is on the path, and writes a snapshot of each.

It has to work with any commit, so it uses only the public interface and the documented file format.
"""

import base64
import hashlib
import json
import logging
import logging.handlers
import pkgutil
import re
import struct
import sys
import tomllib
import warnings
from pathlib import Path

import torch

import tensorglass as tg
from tools.replay import models
from tools.replay.cases import CASES

# The arena holds scratch space for each thread, so a snapshot must not depend on this machine's cores.
THREADS = 2
PREAMBLE = struct.Struct("<8sIII")
RECORD_SECTIONS = ("interface", "graph", "code")


def engine(given, options, tree, file):
    return snapshot_of(tg.compile(**given, **options), tree, file)


def rebuilt(given, options, tree, file):
    tg.compile(**given, target="cpu:generic").save(file)
    return snapshot_of(tg.load(file, trust_code=False, **options), tree, file)


def language_model(given, options, tree, file):
    return snapshot_of(tg.LanguageModel(**given, **options), tree, file)


def torch_compile(given, options, tree, file):
    """Snapshot the report that the backend logs, since this route gives no engine."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    backend = pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["tensorglass"])

    def compile_only(module, examples):
        backend(module, examples, options=options)
        return module.forward

    logger = logging.getLogger("tensorglass")
    logger.setLevel(logging.INFO)
    logger.addHandler(log := logging.handlers.BufferingHandler(capacity=1000))
    torch._dynamo.reset()
    torch.compile(given["model"], backend=compile_only)(*given["args"])
    logger.removeHandler(log)
    (report,) = [argument for record in log.buffer for argument in record.args if hasattr(argument, "kernels")]
    return snapshot_of_report(report)


ROUTES = {route.__name__: route for route in (engine, rebuilt, language_model, torch_compile)}


def snapshot_of_report(report):
    steps = [f"{kernel.name} for {', '.join(kernel.operators)}" for kernel in report.kernels]
    steps += [f"library step {name}" for name in report.library_steps]
    steps += [f"fallback {fallback.operator}" for fallback in report.fallbacks]
    return {"steps": steps, "arena_bytes": report.arena_bytes, "code": {}, "sections": {}}


def snapshot_of(compiled, tree, file):
    snapshot = snapshot_of_report(compiled.report)
    if compiled.report.fallbacks:  # Such an engine can't be saved.
        return snapshot
    compiled.save(file)
    for name, data in read_sections(file).items():
        if name in RECORD_SECTIONS:
            document = json.loads(without_accidents(data.decode()))
            forget_own_lines(document["records"], tree)
            snapshot["code"] |= code_digests(document["records"])
            snapshot["sections"][name] = canonical([*document["records"], document["root"]])
        else:
            snapshot["sections"][name] = [digest(data)]
    return snapshot


def read_sections(file):
    data = file.read_bytes()
    start = PREAMBLE.size + PREAMBLE.unpack_from(data)[2]
    places = json.loads(data[PREAMBLE.size : start])["sections"]
    return {name: data[start + place["offset"] :][: place["bytes"]] for name, place in places.items()}


def without_accidents(text):
    """Drop what source locations say of this checkout's folder, and of how many graphs FX has made so far."""
    return re.sub(r"(<eval_with_key>)\.\d+", r"\1", text.replace(str(Path(__file__).parent), ""))


def forget_own_lines(records, tree):
    """Blank the source lines that lie in Tensorglass's own files, which move whenever those are edited."""
    for record in records:
        if record["$"] == "Source" and record["file"].startswith(str(tree)):
            record.update(file="", line=0)
        elif record["$"] == "Condition" and str(tree) in record["otherwise"]:
            record.update(otherwise=record["otherwise"].partition(str(tree))[0])


def code_digests(records):
    codes = [record for record in records if record["$"] == "Code"]
    return {code["symbol"]: digest(base64.b64decode(records[code["image"]["@"]]["base64"])) for code in codes}


def canonical(records):
    """Write each distinct record as JSON, with the digest of a record's text in place of each reference to it.

    Whether two equal sizes are one object, and so are stored once, depends on what the process compiled before.
    """
    digests = []
    texts = []
    for record in records:
        text = re.sub(r'{"@": (\d+)}', lambda reference: digests[int(reference[1])], json.dumps(record))
        digests.append("@" + digest(text.encode())[:8])
        texts.append(digests[-1] if '"$": "bytes"' in text else text)  # Object files are long.
    return list(dict.fromkeys(texts))


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def main(tree, *paths):
    """Each path is `CASE@TARGET.json`, where that build's snapshot goes."""
    assert Path(tg.__file__).is_relative_to(tree), f"{tg.__file__} is not the source that was asked for"
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for path in paths:
        name, target = path.stem.split("@")
        case = CASES[name]
        torch.manual_seed(0)
        given = getattr(models, case.model)()
        options = {"target": target, "precision": case.precision, "threads": THREADS}
        snapshot = ROUTES[case.route](given, options, tree, tree / f"{path.stem}.tg")
        path.write_text(json.dumps(snapshot))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
