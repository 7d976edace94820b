"""Export three models to C, and compare each with its Python engine: the bits, the speed, and the export's size.

    python benchmarks/c_export.py [minilm] [resnet50-int8] [piper]

Piper is an ONNX file whose output's length is a late size. The two callers take turns, and both map their weights from
a file. For MiniLM it also times new processes from their start to their first result, against ONNX Runtime from Python.
Needs cc and make.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from yardstick.workloads import MINILM, build

import tensorglass as tg

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SECONDS_FOR_EACH_RACE = 4
SECONDS_FOR_EACH_TURN = 0.05
STARTS = 5

# Times as many calls as each line of its input asks for. Like Python's, each allocates its outputs.
TIMER = r"""
#define main example_main
#include "example.c"
#undef main
#include <time.h>

int main(int argc, char **argv) {
    model_handle *model;
    check_status(model_open("model.weights", NULL, &model));
    tensorglass_tensor inputs[8], outputs[8] = {{0}};
    for (int n = 0; n < argc - 1; n++) inputs[n] = load_npy(argv[n + 1], model_input(model, n)->dtype);
    for (int calls; scanf("%d", &calls) == 1; printf("\n"), fflush(stdout)) {
        while (calls--) {
            struct timespec start, end;
            clock_gettime(CLOCK_MONOTONIC, &start);
            check_status(model_run(model, inputs, argc - 1, outputs, model_output_count(model), NULL));
            for (int n = 0; n < model_output_count(model); n++) model_free(&outputs[n]);
            clock_gettime(CLOCK_MONOTONIC, &end);
            printf("%.9f ", end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec));
        }
    }
}
"""
# Prints the time of its first result, so that shutting down does not count against it.
ONNX_RUNTIME = """
import sys, time, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
session.run(None, {x.name: np.load(x.name + ".npy") for x in session.get_inputs()})
print(time.monotonic())
"""


def command(*words):
    subprocess.run([sys.executable, "-m", "tensorglass", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def minilm(path):
    """Like the two below, this saves an engine, and yields inputs for it by name."""
    command("compile", MINILM, "-o", path)
    for shape in (8, 128), (1, 16):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def resnet50_int8(path):
    model, inputs = build("resnet50-1")
    engine = tg.compile(model, inputs, precision="int8", strict=True)
    engine.save(path)
    yield {engine.inputs[0].name: inputs[0].numpy()}


def piper(path):
    ids = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_text())["phoneme_id_map"]
    phonemes = np.array([[n for letter in "^helo wold$" for n in (*ids[letter], 0)]])
    without_noise = np.array([0, 1, 0], np.float32)
    inputs = {"input": phonemes, "input_lengths": np.array([phonemes.size]), "scales": without_noise}
    engine = tg.compile(hf_hub_download(*VOICE))
    engine.run_named(inputs)
    engine.save(path)
    yield inputs


MODELS = {"minilm": minilm, "resnet50-int8": resnet50_int8, "piper": piper}


def has_same_bits(folder, files, expected):
    """Tell whether the example gives the expected outputs, both on one thread and on eight."""
    outputs = [f"output{n}.npy" for n in range(len(expected))]
    for threads in "1", "8":
        subprocess.run(["./example", "--threads", threads, *files, *outputs], cwd=folder, check=True)
        found = [np.load(folder / name) for name in outputs]
        if [(x.shape, x.tobytes()) for x in found] != [(x.shape, x.tobytes()) for x in expected]:
            return False
    return True


def race(folder, files, call):
    """Give the median seconds of a call from Python and from C, and the median of their ratio in each pair of turns."""
    calls = max(3, round(SECONDS_FOR_EACH_TURN / timeit.timeit(call, number=1)))
    turns = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["./timer", *files], cwd=folder, **pipes) as timer:
        end = time.monotonic() + SECONDS_FOR_EACH_RACE
        while time.monotonic() < end:
            in_python = statistics.median(timeit.repeat(call, number=1, repeat=calls))
            print(calls, file=timer.stdin, flush=True)
            in_c = statistics.median(map(float, timer.stdout.readline().split()))
            turns.append((in_python, in_c, in_python / in_c))
    return map(statistics.median, zip(*turns, strict=True))


def compare_starts(folder, files, threads):
    """Time the example from before its process starts until that has ended, and ONNX Runtime until its result."""
    peer = [sys.executable, "-c", ONNX_RUNTIME, hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")]
    ours = []
    theirs = []
    for _ in range(STARTS):
        start = time.monotonic()
        subprocess.run(["./example", *files, "first.npy"], cwd=folder, check=True)
        ours.append(time.monotonic() - start)
        start = time.monotonic()
        theirs.append(float(subprocess.check_output([*peer, str(threads)], cwd=folder)) - start)
    print(
        f"  first result: C {1e3 * min(ours):.1f} ms, ONNX Runtime {1e3 * min(theirs):.0f} ms, "
        f"ratio {min(ours) / min(theirs):.3f}"
    )


def measure(name, folder):
    feeds = list(MODELS[name](folder / "model.tg"))
    command("export", folder / "model.tg", "-o", folder)
    (folder / "timer.c").write_text(TIMER)
    subprocess.run(["make", "-s", "example"], cwd=folder, check=True)
    subprocess.run(["cc", "-O2", "timer.c", "libmodel.a", "-lm", "-lpthread", "-o", "timer"], cwd=folder, check=True)
    size = sum((folder / file).stat().st_size for file in ("libmodel.a", "model.h", "example.c", "Makefile"))
    engine = tg.load(folder / "model.tg")
    print(f"{name}: {engine.threads} threads, {size / 2**20:.2f} MiB beside the weights")

    files = [f"{x.name}.npy" for x in engine.inputs]
    for feed in feeds:
        for key, array in feed.items():
            np.save(folder / f"{key}.npy", array)
        inputs = {x.name: feed[x.name] for x in engine.inputs}
        is_same = has_same_bits(folder, files, engine.run_named(inputs).values())
        in_python, in_c, speed = race(folder, files, lambda inputs=inputs: engine.run_named(inputs))
        print(
            f"  {list(next(iter(inputs.values())).shape)}: {'same' if is_same else 'DIFFERENT'} bits, "
            f"Python {1e3 * in_python:.2f} ms, C {1e3 * in_c:.2f} ms, speed {speed:.3f}x",
            flush=True,
        )
    if name == "minilm":
        compare_starts(folder, files, engine.threads)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            measure(name, Path(temporary))
