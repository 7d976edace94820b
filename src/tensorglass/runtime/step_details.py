"""What a profile says of each step: where it is from, its arithmetic and its memory traffic."""

import functools
import itertools
import zlib
from typing import Any

from tensorglass.ir.types import DType
from tensorglass.program.program import KernelStep, Step, Storage
from tensorglass.runtime.layout import Layout


@functools.lru_cache(maxsize=16)
def step_details(layout: Layout) -> list[dict[str, Any]]:
    program, changes = layout.program, [0] * (len(layout.program.steps) + 1)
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
    source = step.title if isinstance(step, KernelStep) else step.sources[0]
    described: dict[str, Any] = {"operator": source.operator, "module": source.module, "source": source.location}
    if isinstance(step, KernelStep):
        buffers, traffic = layout.program.buffers, {True: 0, False: 0}
        for buffer in (buffers[n] for n in step.buffers):
            touched = min(layout.evaluate(buffer.type.nbytes), layout.evaluate(step.reach) * buffer.type.dtype.size)
            traffic[buffer.storage is Storage.WEIGHT] += touched
        described |= {
            "flops": layout.evaluate(step.flops),
            "bytes": sum(traffic.values()),
            "weight_bytes": traffic[True],
        }
        narrow = (
            buffers[n].type.dtype
            for n in step.buffers[1:]
            if buffers[n].storage is Storage.WEIGHT and buffers[n].type.rank > 2
        )
        described["precision"] = next((x.label for x in narrow if x in (DType.I8, DType.BF16)), "float32")
        described["threads"] = step.workers(layout.evaluate, layout.threads)
    return described
