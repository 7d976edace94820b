"""Writes a faulty layer's production kernels and their operands, with a script that needs nothing of Tensorglass."""

import io
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.debug.comparison import Layer
from tensorglass.debug.rematerialization import Array
from tensorglass.memory.index_maps import element_offsets
from tensorglass.program.abi import CallField, StepField
from tensorglass.program.program import KernelStep, Placement
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.stepping import Observer
from tensorglass.system.files import make_folder, write_bytes


class StepSaver(Observer):
    """Keeps each buffer as the first of `steps` to use it finds it."""

    def __init__(self, steps: Sequence[int]) -> None:
        self.steps = steps
        self.buffers: dict[int, Array] = {}

    def before(self, step: int) -> None:
        if step in self.steps:
            running = self.call.program.steps[step]
            assert isinstance(running, KernelStep)
            result, *operands = running.buffers
            for n in (n for n in (*operands, result, *running.scratch) if n not in self.buffers):
                memory = self.call.memory(n)
                # The arena's stale bytes are no part of the step, and may be anybody's data.
                self.buffers[n] = memory.copy() if n in operands or len(self._writers(n)) > 1 else np.zeros_like(memory)

    def _writers(self, buffer: int) -> list[Any]:
        return [step for step in self.call.program.steps if step.buffers[0] == buffer]

    def write(self, folder: Path, layer: Layer, place: Placement, expected: Array) -> Path:
        call, program = self.call, self.call.program
        table = NativeLayout(program, lambda symbol: 0, call.layout.sizes, 1, separate_buffers=True).table
        rows = table[: len(program.steps) * len(StepField)].reshape(-1, len(StepField))
        steps = [(step, rows[n]) for n in self.steps if isinstance(step := program.steps[n], KernelStep)]
        launches = [(step.symbol, int(row[StepField.TASKS]), int(row[StepField.ARGUMENTS])) for step, row in steps]
        rows[:, StepField.FUNCTION] = 0
        kind, kernels = (
            program.buffers[place.buffer].type,
            {x.symbol for x in program.steps if isinstance(x, KernelStep)},
        )
        wanted = {symbol for symbol, _, _ in launches}
        facts = {
            "layer": layer.name,
            "sources": [str(source) for step, _ in steps for source in step.sources],
            "launches": launches,
            "first_slot": int(CallField.TENSORS),
            "result": place.buffer,
            "dtype": kind.dtype.label,
            "tolerance": layer.tolerance,
        }
        arrays: dict[str, Any] = {
            "facts": np.array(json.dumps(facts)),
            "table": table,
            "offsets": element_offsets(kind, place.view, call.layout.sizes),
            "expected": expected.astype(np.float64),
            **{f"buffer_{n}": memory for n, memory in self.buffers.items()},
            **{
                f"code_{x.symbol}": np.frombuffer(x.image, np.uint8)
                for x in program.code
                if x.symbol not in kernels - wanted
            },
        }
        make_folder(folder)
        np.savez_compressed(data := io.BytesIO(), **arrays)
        write_bytes(folder / "step.npz", data.getvalue())
        write_bytes(folder / "reproduce.py", resources.files(__package__).joinpath("reproduce.txt").read_bytes())
        return folder / "reproduce.py"
