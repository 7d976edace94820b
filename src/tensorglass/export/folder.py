"""Writes an export's folder: the library, the weights, the header, the Makefile and the example."""

import importlib.resources
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorglass.errors import FileError, OptionError
from tensorglass.export.describing import shape_tape_of, shown_type
from tensorglass.export.library import make_library
from tensorglass.export.variants import advice_on, check_exportable, variants_of
from tensorglass.export.weights_file import write_weights
from tensorglass.program.engine_file import EngineFile, Interface
from tensorglass.program.program import Program
from tensorglass.system.files import atomic_write, make_folder, write_bytes, write_text
from tensorglass.version import RELEASE

# By the file that each becomes. In both a name and a template, `@prefix@` stands for the export's prefix.
_TEMPLATES = {"@prefix@.h": "header.h.in", "example.c": "example.c.in", "Makefile": "Makefile.in"}
# The first line of each of those files has this.
_NOTICE = "Written by tensorglass export, which replaces it each time."
# These would clash with the names in the header or in the example.
_OUR_PREFIXES = ("tensorglass", "tensorglass_c", "example")
# These would replace a part of the C library: a file such as `libm.so`, or a function such as `sem_open`.
_LIBC_PREFIXES = ("c", "m", "dl", "rt", "pthread", "sem", "shm", "mq", "iconv")


@dataclass(frozen=True)
class ExportSummary:
    """What an export holds: its targets in the order in which it tries them, and the size of each file by name.

    `advice` says which CPUs it serves badly or not at all, and how to serve them.
    """

    targets: list[str]
    files: dict[str, int]
    advice: list[str]


def export_engine(file: EngineFile, folder: str, prefix: str, targets: Sequence[str] = ()) -> ExportSummary:
    """Export an engine for each of `targets`, or else for its own. Nothing is written if it is refused."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix) or prefix in _OUR_PREFIXES + _LIBC_PREFIXES:
        raise OptionError(
            f"The prefix should be a short name of your own that C allows, such as 'model', not {prefix!r}."
        )
    _check_replaceable(folder, prefix)
    check_exportable(file)
    shape_tape_of(file.interface)
    variants = variants_of(file, targets)
    names = [str(variant.target) for variant in variants]

    make_folder(folder)
    weights_name = f"{prefix}.weights"
    library_name = f"lib{prefix}.a"
    try:
        with atomic_write(os.path.join(folder, weights_name)) as stream:
            weights = write_weights(stream, variants)
            library = make_library(prefix, file.interface, weights)
    except OSError as error:
        raise FileError(f"Can't write '{os.path.join(folder, weights_name)}': {error.strerror}.") from None
    write_bytes(os.path.join(folder, library_name), library)

    about = [
        f"{file.header.model}, in {file.header.precision}, exported by Tensorglass {RELEASE} for {', '.join(names)}.",
        "",
        *_describe_tensors(file.interface, variants[0].program),
    ]
    values = {
        "prefix": prefix,
        "notice": _NOTICE,
        "about": "\n".join(f" * {_for_comment(line)}".rstrip() for line in about),
    }
    texts = {_filled(name, values): _filled(_template(source), values) for name, source in _TEMPLATES.items()}
    for name, text in texts.items():
        write_text(os.path.join(folder, name), text)
    written = (library_name, weights_name, *texts)
    sizes = {name: os.path.getsize(os.path.join(folder, name)) for name in written}
    return ExportSummary(targets=names, files=sizes, advice=advice_on([variant.target for variant in variants]))


def _check_replaceable(folder: str, prefix: str) -> None:
    """Refuse a folder in which the export would replace a text that no export wrote, such as a project's Makefile."""
    for name in _TEMPLATES:
        path = os.path.join(folder, _filled(name, {"prefix": prefix}))
        if os.path.isfile(path):
            with open(path, errors="replace") as text:
                if _NOTICE not in text.readline():
                    raise FileError(
                        f"Exporting would replace '{path}', which is not an export's. Choose another folder."
                    )


def _describe_tensors(interface: Interface, program: Program) -> Iterator[str]:
    for position, (name, n) in enumerate(zip(interface.parameters.paths(), program.inputs, strict=True)):
        note = ", which a call writes to" if position in program.mutated else ""
        if (pinned := interface.signature.arguments[position].pinned) is not None:
            note += f", which must hold {list(pinned)}"
        yield f"Input {position} is {name}: {program.buffers[n].type}{note}"
    outputs = zip(interface.result.paths("output"), program.outputs, interface.signature.output_orders, strict=True)
    for position, (name, n, order) in enumerate(outputs):
        yield f"Output {position} is {name}: {shown_type(program.buffers[n].type, order)}"


def _for_comment(text: str) -> str:
    """Make names from a model's file safe in a C comment, which they must neither end nor continue."""
    return re.sub(r"[^ -~]|\\|\?", "_", text).replace("*/", "* /").replace("/*", "/ *")


def _template(name: str) -> str:
    return (importlib.resources.files("tensorglass.export") / "templates" / name).read_text()


def _filled(template: str, values: dict[str, str]) -> str:
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], template)
