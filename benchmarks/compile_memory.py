"""The peak anonymous memory of compiling a language model and saving it, and of rebuilding the saved file. Linux only.

    python benchmarks/compile_memory.py HuggingFaceTB/SmolLM2-1.7B-Instruct
    python benchmarks/compile_memory.py random-7b

The second writes a random bfloat16 Llama of 6.7B parameters to a temporary folder, which takes 17 GiB of disk.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GIB = 1 << 30
COMPILE = "llm = tg.LanguageModel({model!r}, {precision!r}); llm.save({file!r})"
REBUILD = "llm = tg.load({file!r}, trust_code=False)"


def write_random_llama(folder):
    """Write a shard for each layer. Every matrix is a window of one pool of random numbers, which is quick."""
    import safetensors.torch
    import torch
    import transformers

    config = transformers.LlamaConfig(dtype="bfloat16")  # The defaults are Llama 2 7B's.
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    pool = torch.empty(max(x.numel() for x in shapes.values()) + len(shapes)).normal_(0, 0.02).bfloat16()
    shards = {name: f"model-{'-'.join(name.split('.')[1:3])}.safetensors" for name in shapes}

    def weight(name):
        shape = shapes[name]
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return pool[list(shapes).index(name) :][: shape.numel()].view(shape).clone()

    for shard in set(shards.values()):
        tensors = {name: weight(name) for name in shapes if shards[name] == shard}
        safetensors.torch.save_file(tensors, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def measure(label, code, file):
    """Run `code` and then generate in a new process with an empty cache, and sample its memory from outside."""
    script = f"import tensorglass as tg; {code}; print(llm.generate([1, 2, 3], 8, stop_tokens=[]))"
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TENSORGLASS_CACHE_DIR": cache})
        peak = 0
        while child.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.01)
    if child.returncode:
        sys.exit(f"{label} failed.")
    size = file.stat().st_size
    print(
        f"{label}: {peak / GIB:.2f} GiB at the peak, which is the file's {size / GIB:.2f} GiB "
        f"and {(peak - size) / GIB:.2f} more, in {time.perf_counter() - start:.0f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", help="a name, a folder, or random-7b")
    parser.add_argument("--precision", default="int4")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        if model == "random-7b":
            model = os.path.join(folder, "model")
            write_random_llama(Path(model))
        file = Path(folder, "model.tg")
        measure("Compiling", COMPILE.format(model=model, precision=arguments.precision, file=str(file)), file)
        measure("Rebuilding", REBUILD.format(file=str(file)), file)


if __name__ == "__main__":
    main()
