"""What warming up costs under `torch.compile`: the memory of further graphs, and the stalls of `encode`. Linux only.

    python benchmarks/warm_up.py [weights] [default] [dynamic] [one-graph]

`weights` calls one BERT with three shapes. The others are settings under which `SentenceTransformer.encode` gets
some batches and then lone queries. Each part starts with empty caches.
"""

import gc
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.fx.experimental._config as shape_config
import transformers
from torch._dynamo.utils import counters

MIB = 1 << 20
SHAPES = [(1, 128), (1, 64), (4, 96)]
# Each has the arguments of `torch.compile`, Dynamo's settings, and those of PyTorch's symbolic shapes.
SETTINGS = {
    "default": ({}, {}, {}),
    "dynamic": ({"dynamic": True}, {}, {}),
    "one-graph": (
        {"dynamic": True},
        {"specialize_float": True},
        {"backed_size_oblivious": True, "use_duck_shape": False},
    ),
}
TEXTS = [" ".join(["glass"] * (3 + n % 40)) for n in range(70)]
CALLS = {
    "70 texts": TEXTS,
    "first lone query": "What is a window made of?",
    "second lone query": "When does the train to the coast leave?",
    "5 texts": TEXTS[:5],
    "empty text": "",
    "500 words": " ".join(["glass"] * 500),
}


def anonymous_bytes():
    gc.collect()
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def graphs():
    return counters["stats"]["unique_graphs"]


def measure_weights():
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    weights = sum(x.nbytes for x in model.parameters())
    compiled = torch.compile(model, backend="tensorglass")
    resident = [anonymous_bytes()]
    for shape in SHAPES:
        start = time.perf_counter()
        compiled(torch.randint(1000, 20000, shape))
        seconds = time.perf_counter() - start
        resident.append(anonymous_bytes())
        print(f"  {shape}: graph {graphs()} takes {seconds:.1f} s and {(resident[-1] - resident[-2]) / MIB:.0f} MiB")
    print(f"  The later graphs add {(resident[-1] - resident[1]) / weights:.1%} of {weights / MIB:.0f} MiB of weights.")


def measure_encode(arguments, dynamo_settings, shape_settings):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = {name: model.encode(texts) for name, texts in CALLS.items()}
    model.forward = torch.compile(model.forward, backend="tensorglass", options={"strict": True}, **arguments)
    with torch._dynamo.config.patch(dynamo_settings), shape_config.patch(shape_settings):
        for name, texts in CALLS.items():
            start = time.perf_counter()
            vectors = model.encode(texts)
            seconds = time.perf_counter() - start
            error = abs(vectors - expected[name]).max()
            print(f"  {name:18} {seconds:6.3f} s, {graphs()} graphs so far, largest difference {error:.0e}")


def main():
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for part in sys.argv[1:] or ["weights", *SETTINGS]:
        print(part)
        torch._dynamo.reset()
        counters.clear()
        with tempfile.TemporaryDirectory() as cache, torch.no_grad():
            os.environ["TENSORGLASS_CACHE_DIR"] = cache
            if part == "weights":
                measure_weights()
            else:
                measure_encode(*SETTINGS[part])


if __name__ == "__main__":
    main()
