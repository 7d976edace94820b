"""What a profile says of each step: where it is from, its arithmetic and its memory traffic."""

import functools
import itertools
import zlib
from collections.abc import Callable
from typing import Any

from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType
from tensorglass.program.program import Buffer, KernelStep, Program, Step, Storage
from tensorglass.runtime.layout import Layout


@functools.lru_cache(maxsize=16)
def step_details(layout: Layout) -> list[dict[str, Any]]:
    """Describe each step for a profile's events. The keys are part of the saved profile's format."""
    program = layout.program
    # How the live bytes of the arena change at each step.
    changes = [0] * (len(layout.program.steps) + 1)
    for entry in layout.memory_map():
        changes[entry.live[0]] += entry.size
        changes[entry.live[1]] -= entry.size
    weights = sum(layout.evaluate(x.type.nbytes) for x in program.buffers if x.storage is Storage.WEIGHT)
    shared = {
        "team": layout.threads,
        "model_bytes": weights,
        "program": zlib.crc32(repr([x.sources for x in program.steps]).encode(errors="replace")),
    }
    steps = zip(program.steps, itertools.accumulate(changes), strict=False)
    return [
        {"step": n, "live_bytes": live, **shared, **_describe(step, layout)} for n, (step, live) in enumerate(steps)
    ]


def _describe(step: Step, layout: Layout) -> dict[str, Any]:
    """Give a step's source, and for a kernel its FLOPs, the bytes that it touches, its precision and its threads."""
    source = step.title if isinstance(step, KernelStep) else step.sources[0]
    described: dict[str, Any] = {"operator": source.operator, "module": source.module, "source": source.location}
    if not isinstance(step, KernelStep):
        return described
    return described | describe_work(step, layout.program, layout.evaluate, layout.threads)


def describe_work(step: KernelStep, program: Program, evaluate: Callable[[Size], int], threads: int) -> dict[str, Any]:
    """Give the part of a kernel's details that depends on the sizes."""

    def touched(buffer: Buffer) -> int:
        return min(evaluate(buffer.type.nbytes), evaluate(step.reach) * buffer.type.dtype.size)

    buffers = [program.buffers[n] for n in step.buffers]
    weights = [x for x in buffers if x.storage is Storage.WEIGHT]
    # Packed panels have three axes or more, and their type is the one in which the kernel multiplies.
    precisions = {DType.I8: "int8", DType.U8: "int8", DType.BF16: "bfloat16"}
    narrow = [precisions[x.type.dtype] for x in weights if x.type.rank > 2 and x.type.dtype in precisions]
    return {
        "flops": evaluate(step.flops),
        "bytes": sum(map(touched, buffers)),
        "weight_bytes": sum(map(touched, weights)),
        "precision": narrow[0] if narrow else "float32",
        "threads": step.workers(evaluate, threads),
    }
