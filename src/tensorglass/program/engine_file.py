"""Reads and writes the sections of an engine file. Only its code depends on the machine and on the release."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import FileError, OutOfMemory, UnsupportedSystem
from tensorglass.ir.graph import Graph
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.program import schema
from tensorglass.program.container import Container, Section, write_container
from tensorglass.program.encoding import Schema, decode, encode, read_checked, record
from tensorglass.program.locations import state_locations, weight_locations
from tensorglass.program.portable import from_portable, to_portable
from tensorglass.program.program import KernelStep, Program, Storage
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.program.signature import Signature
from tensorglass.system.files import Path
from tensorglass.system.pages import needing_memory
from tensorglass.weights.store import TensorLocations

MAX_NODES = 500_000
# The section that makes a file a language model's.
LANGUAGE = "language"
# The section that makes it a transcriber's, which has a language model's too.
SPEECH = "speech"
# The section with an ONNX model's own graph, from which further specializations are compiled.
ONNX = "onnx"
MAX_TEXT_BYTES = 1 << 29
TABLE_PIECE_BYTES = 1 << 16
# A longer JSON section of an ONNX model is compressed. A small quantized network's would add a fifth to its file.
MAX_PLAIN_TEXT_BYTES = 1 << 16
# The first byte of a zlib stream, with which no JSON starts.
_ZLIB_START = b"x"


@dataclass(frozen=True)
class Header:
    """An engine file's header. `target`, `system`, `architecture` and `calling_convention` say where its code runs."""

    model: str
    release: str
    target: str
    system: str
    architecture: str
    calling_convention: int
    nodes: int
    precision: str
    has_library_steps: bool
    winograd: bool = True  # The option, which also holds when the graph is compiled again.


HEADER = record(
    "header",
    Header,
    [
        "model",
        "release",
        "target",
        "system",
        "architecture",
        "calling_convention",
        "nodes",
        "precision",
        "has_library_steps",
    ],
    added=["winograd"],
)


@dataclass(frozen=True)
class Interface:
    """How an engine is called: the pytrees around its arguments and its result, and the flat signature between them."""

    parameters: Parameters
    result: PyTree
    signature: Signature


def write_engine(
    path: Path,
    header: Header,
    interface: Interface,
    graph: Graph,
    program: Program,
    weights: memoryview,
    raw: Mapping[str, Section],
) -> None:
    """Write an engine file. `raw` has the sections that are plain bytes, other than the weights."""
    sections = encode_engine(interface, graph, program, compresses=ONNX in raw)
    write_container(path, HEADER.write(header), {**sections, **raw, "weights": _pieces(weights, program)})


def encode_engine(interface: Interface, graph: Graph, program: Program, compresses: bool) -> dict[str, Section]:
    """Make an engine's JSON sections."""
    if len(graph.nodes) > MAX_NODES:
        raise FileError(f"The graph has {len(graph.nodes):,} nodes, and an engine file holds at most {MAX_NODES:,}.")
    texts = {
        "interface": _encode_interface(interface),
        "graph": encode(
            (graph, weight_locations(program), state_locations(program)), schema.graph_schema(), merges_sizes=True
        ),
        "code": encode(program, schema.CODE, merges_sizes=True),
    }
    return {
        name: [zlib.compress(text, 1) if compresses and len(text) > MAX_PLAIN_TEXT_BYTES else text]
        for name, text in texts.items()
    }


def write_uncompiled_engine(path: Path, header: Header, interface: Interface, raw: Mapping[str, Section]) -> None:
    """Write the file of an ONNX model that waits for its first call. It has no graph, code, state or packed weights."""
    write_container(path, HEADER.write(header), {"interface": [_encode_interface(interface)], **raw})


def _encode_interface(interface: Interface) -> bytes:
    trees = {name: to_portable(tree) for name, tree in interface.parameters.trees.items()}
    parameters = dataclasses.replace(interface.parameters, trees=trees)
    return encode((parameters, to_portable(interface.result), interface.signature), schema.INTERFACE)


def _pieces(weights: memoryview, program: Program) -> list[memoryview]:
    """Cut the weights into the pieces in which they are written, with small ones for embedding tables.

    Linux caches a large write in huge pages. That suits a matrix, but reading a few rows of a table would then pull
    in all of it. A table is a weight of which no step touches more than half.
    """
    reach = dict.fromkeys((n for n, x in enumerate(program.buffers) if x.storage is Storage.WEIGHT), 0)
    for step in (x for x in program.steps if isinstance(x, KernelStep)):
        reach.update({n: max(reach[n], typical(step.reach)) for n in step.buffers if n in reach})
    cuts = {0, len(weights)}
    for n, most in reach.items():
        buffer = program.buffers[n]
        if typical(buffer.type.count) > 2 * most:
            cuts.update(range(buffer.offset, buffer.offset + typical(buffer.type.nbytes), TABLE_PIECE_BYTES))
    return [weights[start:end] for start, end in itertools.pairwise(sorted(cuts))]


class EngineFile:
    """An open engine file. Opening checks the header and the interface, and other sections are decoded on demand."""

    def __init__(self, path: Path | Container) -> None:
        self.container = path if isinstance(path, Container) else Container(path)
        with self.reading("header"):
            self.header: Header = read_checked(HEADER, self.container.facts)
        if self.header.nodes > MAX_NODES:
            raise FileError(
                f"'{self.container.name}' has {self.header.nodes:,} nodes, past the limit of {MAX_NODES:,}."
            )
        with self.reading("interface"):
            parameters, result, signature = self._decode("interface", schema.INTERFACE)
            trees = {name: from_portable(tree) for name, tree in parameters.trees.items()}
            self.interface = Interface(dataclasses.replace(parameters, trees=trees), from_portable(result), signature)
            counts = len(self.interface.parameters.paths()), len(result.paths("out"))
            if counts != (len(signature.arguments), len(signature.output_orders)):
                raise ValueError("its parts disagree")
            self._rehearse()
        # Only an ONNX model that waits for its first call has no graph.
        self.is_compiled = "graph" in self.container.sections or ONNX not in self.container.sections
        if self.is_compiled:
            self._text("graph")

    def program(self) -> Program:
        """Decode the steps, the buffers and the machine code."""
        with self.reading("code"):
            program = self._decode("code", schema.CODE)
            if not isinstance(program, Program):
                raise ValueError("it holds no program")
            return program

    def graph(self) -> tuple[Graph, TensorLocations, TensorLocations]:
        """Decode the graph, and where the model's weights and its state lie in their sections."""
        with self.reading("graph"):
            graph, weights, state = self._decode("graph", schema.graph_schema())
            if len(graph.nodes) != self.header.nodes:
                raise ValueError("the header gives another number of nodes")
            return graph, weights, state

    def verify(self) -> None:
        """Check every section, which reads the whole file."""
        for name in self.container.sections:
            self.container.section(name)

    @contextlib.contextmanager
    def reading(self, part: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Report an error inside as damage to a part of the file, unless it is in `passing` or is this machine's.

        The file's checksums may be right and its contents still be nonsense.
        """
        name = self.container.name
        try:
            with needing_memory(f"load '{name}'"):
                yield
        except (FileError, OutOfMemory, UnsupportedSystem, Warning):
            raise
        except passing:
            raise
        except (ImportError, OSError) as error:  # The file is mapped, so reading it raises neither.
            raise UnsupportedSystem(f"This machine lacks something that loading '{name}' needs: {error}.") from error
        except Exception as error:
            raise self.container.damaged(part, error) from None

    def _rehearse(self) -> None:
        """Flatten and rebuild a dummy call, so that a nonsensical interface is found now and is blamed on the file."""
        parameters = self.interface.parameters
        if not all(isinstance(name, str) for name in (*parameters.trees, *parameters.positional)):
            raise ValueError("a parameter's name is not text")
        blanks = itertools.repeat(None)
        parameters.take((), {name: tree.fill(blanks) for name, tree in parameters.trees.items()})
        self.interface.result.fill(blanks)
        if parameters.flat_count > len(parameters.positional):
            raise ValueError("its parts disagree")
        for argument in self.interface.signature.arguments:
            if not isinstance(argument.pinned, tuple | None) or not isinstance(argument.dtype, DType | None):
                raise ValueError(f"'{argument.name}' is not an input's description")

    def _text(self, name: str) -> memoryview:
        """Give a JSON section, once its size and its checksum are checked."""
        if len(self.container.section(name, verify=False)) > MAX_TEXT_BYTES:
            raise FileError(f"The {name} of '{self.container.name}' is past the limit of {MAX_TEXT_BYTES:,} bytes.")
        return self.container.section(name)

    def _decode(self, name: str, records: Schema) -> Any:
        text = bytes(self._text(name))
        if text.startswith(_ZLIB_START):
            text = zlib.decompressobj().decompress(text, MAX_TEXT_BYTES)
        return decode(text, records)
