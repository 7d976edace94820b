"""Compiles MiniLM in two processes that share a cache, and gives the time in each phase."""

import collections
import os
import subprocess
import sys
import tempfile
import time

import torch
from turns import build

import tensorglass as tg
from tensorglass.events.events import Kind


def compile_once():
    model, inputs = build("minilm-1x128")
    with tg.profile() as profile, torch.no_grad():
        start = time.perf_counter()
        tg.compile(model, inputs)(*inputs)
        total = time.perf_counter() - start
    phases = collections.defaultdict(list)
    for event in (x for x in profile.events if x.kind is Kind.COMPILE):
        phases[event.name].append((event.end - event.start) / 1e9)
    tracing, kernels = sum(phases["trace with torch.export"]), len(phases["generate a kernel"])
    print(f"{sys.argv[1]}: {tracing:.2f} s of tracing, {total - tracing:.2f} s of ours, {kernels} kernels generated")


if __name__ == "__main__":
    if sys.argv[1:]:
        compile_once()
    else:
        with tempfile.TemporaryDirectory() as folder:
            for label in "cold", "warm", "warm":
                subprocess.run([sys.executable, __file__, label], env=os.environ | {"TENSORGLASS_CACHE_DIR": folder})
