"""Measures a saved embedder: the time to a process's first vector, and the memory of `tensorglass embed`.

    python benchmarks/embedding.py [start] [memory]

The start is raced against ONNX Runtime with `tokenizers`, on an ONNX export of the same model.
"""

import argparse
import compileall
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tensorglass as tg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_NAME = "Xenova/all-MiniLM-L6-v2"
OURS = "import sys, tensorglass as tg; tg.load(sys.argv[1]).encode('how do I catch an exception')"
PEER = """
import sys, numpy as np, onnxruntime, tokenizers
session = onnxruntime.InferenceSession(sys.argv[1])
ids = np.array([tokenizers.Tokenizer.from_file(sys.argv[2]).encode('how do I catch an exception').ids])
feeds = {'input_ids': ids, 'attention_mask': np.ones_like(ids), 'token_type_ids': np.zeros_like(ids)}
vector = session.run(None, feeds)[0][0].mean(0)
vector /= np.linalg.norm(vector)
"""
WORDS = ["ferry", "harbour", "tide", "basket", "market", "letter", "river", "storm", "field", "museum"]
# A child's peak memory starts from its parent's, so a small process stands between this one and what it measures.
PEAK_OF = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def seconds_of(*arguments):
    """Run Python, and give its wall time and its CPU time."""
    start = time.perf_counter()
    before = os.times()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - start, cpu


def measure_start(saved, rounds):
    from huggingface_hub import hf_hub_download

    compileall.compile_dir(Path(tg.__file__).parent, quiet=1)  # As pip does.
    files = [hf_hub_download(ONNX_NAME, file) for file in ("onnx/model.onnx", "tokenizer.json")]
    commands = {"tensorglass": ("-c", OURS, saved), "onnxruntime": ("-c", PEER, *files)}
    turns = [[seconds_of(*command) for command in commands.values()] for _ in range(rounds)]
    for who, times in zip(commands, zip(*turns, strict=True), strict=True):
        wall, cpu = (1e3 * statistics.median(x) for x in zip(*times, strict=True))
        print(f"{who:12} first vector after {wall:.0f} ms, of CPU time {cpu:.0f} ms")


def measure_memory(saved, folder):
    draw = random.Random(0)
    peaks = []
    for lines in (10_000, 100_000):
        texts = folder / "texts.txt"
        texts.write_text("".join(" ".join(draw.sample(WORDS, draw.randint(1, 2))) + "\n" for _ in range(lines)))
        command = [sys.executable, "-m", "tensorglass", "embed", saved, texts, "-o", folder / "vectors.npy"]
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK_OF, *command])))
        print(f"{lines:7,} lines: a peak of {peaks[-1] / 1024:.0f} MiB")
    print(f"Ten times the lines take {peaks[1] / peaks[0]:.2f} times the memory.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["start", "memory"])
    parser.add_argument("--saved", type=Path, help="a saved embedder of that model (default: compile one)")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        saved = arguments.saved or folder / "embedder.tg"
        if not arguments.saved:
            tg.Embedder(NAME, arguments.precision).save(saved)
        if "start" in arguments.parts:
            measure_start(saved, arguments.rounds)
        if "memory" in arguments.parts:
            measure_memory(saved, folder)


if __name__ == "__main__":
    main()
