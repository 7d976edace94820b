"""Writes a faulty layer's production kernels and their operands, with a script that needs nothing of Tensorglass."""

import io
import json
from collections.abc import Collection, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.debug.comparison import Layer
from tensorglass.debug.placements import written_by
from tensorglass.debug.rematerialization import Array
from tensorglass.memory.index_maps import element_offsets
from tensorglass.program.abi import CallField, StepField
from tensorglass.program.program import KernelStep, Placement, Program
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.stepping import Observer
from tensorglass.system.files import make_folder, write_bytes


class StepSaver(Observer):
    """An observer that snapshots the buffers of some kernel steps, so that `write` can make a reproducer of them.

    Each buffer is copied just before the first of `steps` that uses it.
    """

    def __init__(self, steps: Sequence[int]) -> None:
        self.steps = steps
        self.buffers: dict[int, Array] = {}

    def before(self, step: int) -> None:
        """Snapshot the buffers of a step that is to be saved, with zeros for those whose contents it does not need."""
        if step not in self.steps:
            return
        kernel_step = self.call.program.steps[step]
        assert isinstance(kernel_step, KernelStep)
        result, *operands = kernel_step.buffers
        for buffer in (*operands, result, *kernel_step.scratch):
            if buffer in self.buffers:
                continue
            memory = self.call.memory(buffer)
            if buffer in operands or self._count_writers(buffer) > 1:
                self.buffers[buffer] = memory.copy()
            else:
                # The arena's stale bytes are no part of the step, and may be anybody's data.
                self.buffers[buffer] = np.zeros_like(memory)

    def _count_writers(self, buffer: int) -> int:
        return sum(1 for step in self.call.program.steps if written_by(step) == buffer)

    def write(self, folder: Path, layer: Layer, placement: Placement, expected: Array) -> Path:
        """Write `step.npz` and the script `reproduce.py` that runs it into `folder`. Return the script's path.

        The script checks the layer's result, which lies at `placement`, against `expected`.
        """
        arrays = self._archive_contents(layer, placement, expected)
        make_folder(folder)
        archive = io.BytesIO()
        np.savez_compressed(archive, **arrays)
        write_bytes(folder / "step.npz", archive.getvalue())
        script = resources.files(__package__).joinpath("reproduce.txt").read_bytes()
        write_bytes(folder / "reproduce.py", script)
        return folder / "reproduce.py"

    def _archive_contents(self, layer: Layer, placement: Placement, expected: Array) -> dict[str, Any]:
        """Gather the arrays of `step.npz`, under the names by which `reproduce.txt` reads them."""
        program = self.call.program
        sizes = self.call.layout.sizes
        table = NativeExecutable(program).layout(sizes, 1, separate_buffers=True).table
        rows = table[: len(program.steps) * len(StepField)].reshape(-1, len(StepField))
        rows[:, StepField.FUNCTION] = 0

        launches = []
        sources: list[str] = []
        for number in self.steps:
            step = program.steps[number]
            if isinstance(step, KernelStep):
                row = rows[number]
                launches.append((step.symbol, int(row[StepField.TASKS]), int(row[StepField.ARGUMENTS])))
                sources += map(str, step.sources)

        result_type = program.buffers[placement.buffer].type
        metadata = {
            "layer": layer.name,
            "sources": sources,
            "launches": launches,
            "first_slot": int(CallField.TENSORS),
            "result": placement.buffer,
            "dtype": result_type.dtype.label,
            "tolerance": layer.tolerance,
        }
        object_files = _object_files(program, launched={symbol for symbol, _, _ in launches})
        return {
            "facts": np.array(json.dumps(metadata)),
            "table": table,
            "offsets": element_offsets(result_type, placement.view, sizes),
            "expected": expected.astype(np.float64),
            **{f"buffer_{number}": memory for number, memory in self.buffers.items()},
            **{f"code_{symbol}": image for symbol, image in object_files.items()},
        }


def _object_files(program: Program, launched: Collection[str]) -> dict[str, Array]:
    """Give the object files of the `launched` kernels and of all the helper functions, by symbol."""
    kernels = {step.symbol for step in program.steps if isinstance(step, KernelStep)}
    return {
        code.symbol: np.frombuffer(code.image, np.uint8)
        for code in program.code
        if code.symbol in launched or code.symbol not in kernels
    }
