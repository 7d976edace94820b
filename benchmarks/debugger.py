"""On real models: recorded tensors against forward hooks, and whether `compare` finds one changed weight."""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from turns import build

import tensorglass as tg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import hooked

TRIALS = 20


def main(workload):
    model, inputs = build(workload)
    engine, seen = tg.compile(model, inputs), hooked(model, *inputs)
    with engine.record("*") as recording:
        recorded = engine(*inputs)
    pairs = [(np.abs(recording[-1][name] - x.numpy()), np.abs(x.numpy())) for name, x in seen.items()]
    error, scaled = max(gap.max() for gap, _ in pairs), max((gap / (1 + size)).max() for gap, size in pairs)
    print(f"{workload}: {len(seen)} outputs differ by {error:.1e}, and by {scaled:.1e} of one plus their size")
    print(f"{workload}: the same bits when recording: {torch.equal(recorded, engine(*inputs))}")
    draw, found = random.Random(0), 0
    used = [
        (name, x) for name, x in model.named_parameters() if name.rpartition(".")[0] in seen and "pooler" not in name
    ]
    for name, weight in draw.sample(used, TRIALS):
        before = weight.clone()
        weight.view(-1)[draw.randrange(weight.numel())] += 0.05
        first = tg.compare(engine, model, inputs).first
        found += first is not None and first.module == name.rpartition(".")[0]
        weight.copy_(before)
    print(f"{workload}: found {found} of {TRIALS}, and when unchanged: {tg.compare(engine, model, inputs).first}")


if __name__ == "__main__":
    with torch.no_grad():
        main("minilm-1x128")
        main("resnet50-1")
