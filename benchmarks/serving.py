"""Races `tensorglass serve` at eight concurrent clients: generation against llama.cpp, and embeddings against `encode`.

Each client streams 128 tokens after a fresh prompt of 128, and the rate counts the time for both. llama.cpp decodes
eight sequences through its batch API in this process, so it pays for no HTTP, JSON or detokenizing. It runs with and
without a unified KV cache, and the faster counts. It needs llama-cpp-python, built for this CPU, and gguf.
"""

import argparse
import asyncio
import base64
import logging
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from http_load import ask_all, serving
from turns import SETTLE_SECONDS, workloads

import tensorglass as tg

CLIENTS = 8
PROMPT_TOKENS = 128
NEW_TOKENS = 128
TEXTS = 1024
TEXTS_PER_REQUEST = 32
# The least ratios that pass.
GENERATION_TARGET = 1.3
EMBEDDING_TARGET = 0.85


def fresh_prompts():
    return [random.sample(range(1000, 20000), PROMPT_TOKENS) for _ in range(CLIENTS)]


def llama_cpp_rate(path, is_unified):
    """Make a function that gives llama.cpp's tokens per second on some prompts, as parallel sequences."""
    import llama_cpp as lc
    from race import THREADS

    model = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
    options = lc.llama_context_default_params()
    options.n_threads = options.n_threads_batch = THREADS
    options.n_seq_max = CLIENTS
    options.n_ctx = CLIENTS * (PROMPT_TOKENS + NEW_TOKENS)
    options.n_batch = CLIENTS * PROMPT_TOKENS
    options.kv_unified = is_unified
    context = lc.llama_init_from_model(model, options)
    vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
    batch = lc.llama_batch_init(options.n_batch, 0, 1)

    def decode(pending, position):
        """Run each sequence's pending tokens, which start at `position`, and give its likeliest next one."""
        row = 0
        last_rows = []
        for sequence, tokens in enumerate(pending):
            for offset, token in enumerate(tokens):
                batch.token[row] = token
                batch.pos[row] = position + offset
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence
                batch.logits[row] = offset == len(tokens) - 1
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if lc.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode.")
        rows = (np.ctypeslib.as_array(lc.llama_get_logits_ith(context, row), (vocabulary,)) for row in last_rows)
        return [[int(logits.argmax())] for logits in rows]

    def rate(prompts):
        lc.llama_memory_clear(lc.llama_get_memory(context), False)
        start = time.perf_counter()
        pending = decode(prompts, 0)
        for position in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS - 1):
            pending = decode(pending, position)
        return len(prompts) * NEW_TOKENS / (time.perf_counter() - start)

    return rate


def stream_completions(port, prompts, clients):
    """Give each prompt's streamed text, and the tokens per second of them all."""
    settings = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
    settings |= {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [{"prompt": prompt} | settings for prompt in prompts]
    replies, seconds = asyncio.run(ask_all(port, "/v1/completions", bodies, clients))
    tokens = sum(reply.events()[-1]["usage"]["completion_tokens"] for reply in replies)
    assert tokens == len(prompts) * NEW_TOKENS
    return [reply.text() for reply in replies], tokens / seconds


def in_turns(contenders, rounds):
    """Give each contender's rate in each round, after one round to warm up."""
    rates = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            time.sleep(SETTLE_SECONDS)
            rates[name].append(contender())
    return {name: statistics.median(own[1:]) for name, own in rates.items()}


def race_generation(name, precision, rounds, folder):
    import generate

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    generate.llama_cpp(name, precision, folder)  # This writes the file.
    unified, separate = (llama_cpp_rate(folder / f"{precision}.gguf", x) for x in (True, False))
    tg.LanguageModel(name, precision).save(folder / "model.tg")
    with serving(folder / "model.tg") as server:
        contenders = {
            "ours": lambda: stream_completions(server.port, fresh_prompts(), CLIENTS)[1],
            "unified": lambda: unified(fresh_prompts()),
            "separate": lambda: separate(fresh_prompts()),
        }
        rates = in_turns(contenders, rounds)
        prompts = fresh_prompts()
        together, _ = stream_completions(server.port, prompts, CLIENTS)
    with serving(folder / "model.tg") as server:  # Its prefix cache is empty.
        alone, _ = stream_completions(server.port, prompts, 1)
    peer = max(rates["unified"], rates["separate"])
    ratio = rates["ours"] / peer
    same = sum(a == b for a, b in zip(together, alone, strict=True))
    print(
        f"generate {precision:8} server {rates['ours']:.0f} tokens/s, llama.cpp {peer:.0f}: {ratio:.2f}x. "
        f"{same} of {CLIENTS} answers are the same alone."
    )
    return ratio >= GENERATION_TARGET and same == CLIENTS


def race_embeddings(name, precision, rounds, folder):
    import samples

    texts = samples.texts(TEXTS)
    tg.Embedder(name, precision).save(folder / "embedder.tg")
    embedder = tg.load(folder / "embedder.tg")
    starts = range(0, TEXTS, TEXTS_PER_REQUEST)
    # The official client asks for base64 too.
    bodies = [{"input": texts[n : n + TEXTS_PER_REQUEST], "encoding_format": "base64"} for n in starts]

    def in_process():
        start = time.perf_counter()
        embedder.encode(texts, show_progress_bar=False)
        return TEXTS / (time.perf_counter() - start)

    with serving(folder / "embedder.tg") as server:

        def over_http():
            return asyncio.run(ask_all(server.port, "/v1/embeddings", bodies, CLIENTS))

        rates = in_turns({"http": lambda: TEXTS / over_http()[1], "encode": in_process}, rounds)
        served = b"".join(base64.b64decode(x["embedding"]) for reply in over_http()[0] for x in reply.json()["data"])
    is_same = served == embedder.encode(texts, show_progress_bar=False).tobytes()
    ratio = rates["http"] / rates["encode"]
    print(
        f"embed    {precision:8} server {rates['http']:.0f} texts/s, encode {rates['encode']:.0f}: {ratio:.0%}. "
        f"The vectors have {'the same' if is_same else 'OTHER'} bits."
    )
    return ratio >= EMBEDDING_TARGET and is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", default="generate,embed")
    parser.add_argument("--precisions", default="float32,int8,int4", help="embeddings have no int4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    parser.add_argument("--embedder", default=workloads.MINILM)
    arguments = parser.parse_args()
    jobs = arguments.jobs.split(",")
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        for precision in arguments.precisions.split(","):
            if "generate" in jobs:
                passed.append(race_generation(arguments.language_model, precision, arguments.rounds, Path(folder)))
            if "embed" in jobs and precision != "int4":
                passed.append(race_embeddings(arguments.embedder, precision, arguments.rounds, Path(folder)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
