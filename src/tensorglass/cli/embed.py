"""Turn each line of a file into a vector, with a sentence-transformers model or a saved embedder."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterable
from typing import BinaryIO, get_args

from tensorglass.cli.tasks import open_task
from tensorglass.cli.terminal import check_output, positive, progress
from tensorglass.cli.text_files import open_text, read_texts
from tensorglass.errors import FileError, OptionError
from tensorglass.ir.operators import Precision
from tensorglass.system.files import atomic_write
from tensorglass.system.npy import write_npy_rows
from tensorglass.tasks.embedding.embedder import Embedder, stream_vectors, vector_width
from tensorglass.tasks.embedding.vectors import Vectors

_JSON_LINES = (".jsonl", ".ndjson")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a saved embedder")
    parser.add_argument("texts", metavar="TEXTS", help="a UTF-8 file with a text on each line, or - for standard input")
    parser.add_argument("-o", "--output", metavar="FILE", help="a .npy or .jsonl file (default: print JSON Lines)")
    parser.add_argument("--field", help="read JSON Lines, with the text in this field (default for .jsonl: text)")
    parser.add_argument("--prompt", metavar="TEXT", help="put this before each text")
    parser.add_argument("--prompt-name", metavar="NAME", help="put the model's prompt of this name before each text")
    parser.add_argument("--normalize", action="store_true", help="scale each vector to unit length")
    parser.add_argument("--truncate-dim", metavar="N", type=positive, help="keep each vector's first N dimensions")
    parser.add_argument("--precision", choices=get_args(Precision), help="the model's (default: float32)")
    parser.add_argument("--threads", type=positive, help="(default: the cores available)")
    parser.add_argument(
        "--no-trust-code", action="store_true", help="compile a saved embedder's graph, and run none of its code"
    )


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    if output is not None:
        _check_vectors_file(output, arguments.texts)
    is_json = arguments.texts.lower().endswith((*_JSON_LINES, ".json"))
    field = arguments.field or ("text" if is_json else None)
    with open_text(arguments.texts) as source:
        embedder = _open_embedder(arguments)
        vectors = stream_vectors(
            embedder,
            read_texts(source, arguments.texts, field),
            prompt_name=arguments.prompt_name,
            prompt=arguments.prompt,
            normalize=arguments.normalize,
            truncate_dim=arguments.truncate_dim,
        )
        with contextlib.closing(vectors):
            if output is None:
                _write_json_lines(sys.stdout.buffer, vectors)
                return 0
            with atomic_write(output) as file:
                if output.lower().endswith(_JSON_LINES):
                    _write_json_lines(file, vectors)
                else:
                    write_npy_rows(file, vectors, vector_width(embedder, arguments.truncate_dim))
    return 0


def _check_vectors_file(output: str, texts: str) -> None:
    if not output.lower().endswith((".npy", *_JSON_LINES)):
        raise OptionError(f"The output should be a .npy or a .jsonl file, not '{output}'.")
    check_output(output)
    if os.path.realpath(output) == os.path.realpath(texts):
        raise FileError(f"'{output}' holds the texts. Choose another name for the vectors.")


def _open_embedder(arguments: argparse.Namespace) -> Embedder:
    options = {"threads": arguments.threads}
    if arguments.precision:
        options["precision"] = arguments.precision
    if os.path.isfile(arguments.model) or arguments.model.endswith(".tg"):
        return Embedder.load(arguments.model, not arguments.no_trust_code, **options)
    with progress() as stage:
        stage(f"Compiling {arguments.model}")
        embedder: Embedder = open_task("embed", arguments.model, **options)
    return embedder


def _write_json_lines(file: BinaryIO, chunks: Iterable[Vectors]) -> None:
    for chunk in chunks:
        for vector in chunk:
            file.write(json.dumps(vector.tolist()).encode() + b"\n")
