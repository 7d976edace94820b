"""Keeps a second engine in an engine's file, as an encoder is kept in its decoder's. docs/deployment.md has the format.

Its sections have its name and a dot before their own. A buffer of weights that both engines read is stored once.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorglass.program.container import SECTION_ALIGNMENT, Container, Section
from tensorglass.weights.shared import Buffers, gathered
from tensorglass.weights.store import Block


def offset_within(buffer: Block, block: Block) -> int | None:
    """Return where in `block` a buffer's memory lies, or None if it lies elsewhere."""
    offset = buffer.ctypes.data - block.ctypes.data
    return offset if 0 <= offset <= block.size - buffer.size else None


def embed_sections(
    name: str,
    header: Mapping[str, Any],
    sections: Mapping[str, Section],
    buffers: Buffers,
    weight_bytes: int,
    host_weights: Block,
) -> dict[str, Section]:
    """Name an engine's sections for its host's file, and add its header and the weights that the host lacks."""
    places = []
    pieces: list[bytes | memoryview] = []
    end = 0
    for offset, buffer in buffers.items():
        start = offset_within(buffer, host_weights)
        places.append(
            [
                offset,
                buffer.size,
                "weights" if start is not None else f"{name}.weights",
                end if start is None else start,
            ]
        )
        if start is None:
            padding = bytes(-buffer.size % SECTION_ALIGNMENT)
            pieces += [buffer.data, padding]
            end += buffer.size + len(padding)
    facts = json.dumps({**header, "weight_bytes": weight_bytes, "weight_places": places}).encode()
    return {f"{name}.{part}": data for part, data in {"header": [facts], **sections, "weights": pieces}.items()}


class EmbeddedContainer(Container):
    """The engine of some name in a host's file, as if it had a file of its own.

    It raises `ValueError` and the like for nonsense, so make it within the host's `reading`.
    """

    def __init__(self, host: Container, name: str) -> None:
        self._host = host
        self._prefix = f"{name}."
        self.name = host.name
        self.size = host.size
        self.version = host.version
        self.facts = json.loads(bytes(host.section(f"{name}.header")))
        self.sections = {
            x.removeprefix(self._prefix): at for x, at in host.sections.items() if x.startswith(self._prefix)
        }
        self.weight_bytes = int(self.facts["weight_bytes"])
        self._places = self.facts["weight_places"]

    def weight_buffers(self, verify: bool = False) -> Buffers:
        """Give the memory of each buffer of weights, uncopied."""
        holders = {holder for _, _, holder, _ in self._places}
        blocks = {holder: np.frombuffer(self._host.section(holder, verify), np.uint8) for holder in holders}
        return {offset: blocks[holder][start : start + size] for offset, size, holder, start in self._places}

    def section(self, name: str, verify: bool = True) -> memoryview:
        """Give a section's bytes. The weights are copied together, which only compiling them again needs."""
        if name == "weights":
            return gathered(self.weight_buffers(verify), self.weight_bytes).data
        return self._host.section(self._prefix + name, verify)
