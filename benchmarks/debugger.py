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
    error = max(np.abs(recording[-1][name] - x.numpy()).max() for name, x in seen.items())
    print(f"{workload}: {len(seen)} outputs within {error:.1e}, same bits: {torch.equal(recorded, engine(*inputs))}")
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
