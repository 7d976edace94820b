"""Memory on Linux: each workload's arena and weights, and whether resident memory stays flat.

    python benchmarks/memory.py [arenas] [shapes] [engines] [weights]

Each measurement has a process of its own.
"""

import ctypes
import gc
import multiprocessing
import pathlib
import random
import sys
import weakref

import torch
from yardstick.workloads import WORKLOADS, build

import tensorglass as tg

MIB = 2**20


def resident(trimmed: bool = False) -> int:
    """Anonymous memory, which leaves out the pages of libraries and of mapped checkpoints."""
    gc.collect()
    if trimmed:
        ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def arenas() -> None:
    for name in WORKLOADS:
        model, inputs = build(name)
        engine, want = tg.compile(model, inputs, strict=True), model(*inputs)
        report, error = engine.report, (engine(*inputs) - want).norm() / want.norm()
        ratio = report.arena_bytes / report.lower_bound_bytes
        print(f"{name}: an arena of {report.arena_bytes:,} bytes, {ratio:.3f} of the bound; error {error:.1e}")


def shapes() -> None:
    model, inputs = build("minilm-1x16")
    sizes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=64)}
    engine = tg.compile(model, tuple(x.repeat(2, 1) for x in inputs), dynamic_shapes=((sizes, sizes),))
    del model
    draw, tokens = random.Random(0).randint, torch.ones(8 * 64, dtype=torch.int64)
    engine(*[tokens.view(8, 64)] * 2)
    before = resident()
    for _ in range(10_000):
        batch, length = draw(1, 8), draw(1, 64)
        engine(*[tokens[: batch * length].view(batch, length)] * 2)
    print(f"10,000 random shapes: {before / MIB:.1f} MiB after the largest, then {resident() / before - 1:+.2%}")


def engines() -> None:
    sizes = []
    for count in range(1, 221):
        layer, x = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval(), torch.randn(1, 128, 256)
        tg.compile(layer, (x,))(x)
        gc.collect()  # Tracing leaves cycles, which would otherwise pile up by the dozen between collections.
        sizes += [resident()] if count in (20, 120, 220) else []
    print("After 20, 120 and 220 engines of 3 MiB:", ", ".join(f"{size / MIB:.1f}" for size in sizes), "MiB")


def weights_of(name: str) -> None:
    """What deleting the engine gives back, once the model is gone and the C library has returned its free heap."""
    model, inputs = build(name)
    engine, size = tg.compile(model, inputs), sum(x.nbytes for x in model.parameters())
    engine(*inputs)
    arena, originals = engine.arena_bytes(), [weakref.ref(x) for x in model.parameters()]
    del model
    before = resident(trimmed=True)
    del engine
    held, alive = before - resident(trimmed=True) - arena, sum(x() is not None for x in originals)
    print(
        f"{name}: beside its arena it held {held / MIB:.1f} MiB, {held / size:.3f} of the weights; {alive} outlive it"
    )


def measure(name: str, *arguments: str) -> None:
    with torch.no_grad():
        globals()[name](*arguments)


if __name__ == "__main__":
    for choice in sys.argv[1:] or ("arenas", "shapes", "engines", "weights"):
        jobs = (
            [("weights_of", "minilm-1x128"), ("weights_of", "smollm2-prefill-64")]
            if choice == "weights"
            else [(choice,)]
        )
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            pool.starmap(measure, jobs, chunksize=1)
