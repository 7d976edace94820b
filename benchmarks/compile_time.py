"""How the time to compile grows with depth. Each run is a new process, so that no kernel is already compiled."""

import multiprocessing
import time

import torch
import transformers

import tensorglass as tg


def seconds_for(layers: int) -> float:
    config = transformers.BertConfig(
        hidden_size=128, num_hidden_layers=layers, num_attention_heads=4, intermediate_size=512
    )
    model, tokens = transformers.BertModel(config).eval(), torch.randint(1000, (1, 64))
    start = time.perf_counter()
    tg.compile(model, (tokens,), strict=True)(tokens)
    return time.perf_counter() - start


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        shallow, deep = pool.map(seconds_for, (12, 120), chunksize=1)
    print(f"12 layers: {shallow:.1f} s, 120 layers: {deep:.1f} s, {deep / shallow:.1f} times as long")
