"""SmolLM2's perplexity in each precision and under Q4_0's rounding, and its speed of decoding."""

import pydoc_data.topics
import random
import sys
from pathlib import Path

import torch
import transformers
from turns import in_turns, median_seconds, ratio, workloads

import tensorglass as tg
from tensorglass.profiler import roofline
from tensorglass.system.cores import available_cores

NAME, WINDOW, WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 12


def manual():
    """Python's reference manual, which every installation has."""
    return " ".join("\n".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())


def english():
    """Windows of the file that is named, or else of the manual."""
    text = Path(sys.argv[1]).read_text() if sys.argv[1:] else manual()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(" ".join(text.split())).input_ids
    stride = max(WINDOW, len(tokens) // WINDOWS)
    return [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW + 1, stride)][:WINDOWS]


def perplexity(logits_of, windows):
    losses = [
        torch.nn.functional.cross_entropy(torch.as_tensor(logits_of(x))[:-1], torch.tensor(x[1:])) for x in windows
    ]
    return float(torch.stack(losses).mean().exp())


def round_as_q4_0(weight):
    blocks = weight.view(-1, 32)
    scale = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    blocks.copy_(((blocks / scale).nan_to_num() + 8.5).floor().clamp(max=15).sub(8) * scale.half())


def eight_against_one(llm):
    def generate(count):
        prompts = [[random.randrange(1000, 20000)] for _ in range(count)]
        llm.generate(prompts, 64, stop_tokens=[])

    one, eight = in_turns([lambda: generate(1), lambda: generate(8)], rounds=5, repeat=1)
    print(f"Eight requests make {8 * ratio(one, eight):.2f}x the tokens per second of one")


def decoding_against_memory(llm, precision):
    """The bytes that a token's kernels touch over its whole time, Python included, beside a plain read of memory."""
    request = llm.submit([1000], max_new_tokens=200, stop_tokens=[])
    llm.step()
    with tg.profile() as profile:
        llm.step()
    touched = sum(row.bytes or 0 for row in profile.rows())
    rate = touched / median_seconds(llm.step, repeat=100)
    request.cancel()
    _, bandwidth = max(roofline.measure(available_cores(), ())["bandwidths"])
    print(f"{precision}: a token reads {touched / 1e6:.0f} MB at {rate / 1e9:.1f} of {bandwidth / 1e9:.1f} GB/s")


def main():
    model, windows = workloads.pretrained(NAME, "AutoModelForCausalLM"), english()
    models = {name: tg.LanguageModel(model, name) for name in ("float32", "int8", "int4")}
    eight_against_one(models["float32"])
    for name, llm in models.items():
        decoding_against_memory(llm, name)
    if sys.argv[1:]:  # On the manual itself, this would measure how well it was fitted.
        models["int4, calibrated"] = tg.LanguageModel(model, "int4", calibration=manual())
    figures = {name: perplexity(llm.logits, windows) for name, llm in models.items()}
    for layer in model.model.layers.modules():  # The head stays exact, which favours Q4_0.
        if isinstance(layer, torch.nn.Linear):
            round_as_q4_0(layer.weight)
    figures["Q4_0"] = perplexity(lambda x: model(torch.tensor([x])).logits[0], windows)
    for name, figure in figures.items():
        print(f"{name}: {figure:.3f} ({figure / figures['float32'] - 1:+.2%}) on {len(windows) * WINDOW} tokens")


if __name__ == "__main__":
    with torch.no_grad():
        main()
