"""Embeds sentences with all-MiniLM-L6-v2, and compares that with sentence-transformers. `make demo` runs this."""

import re
import statistics
import tempfile
import time

import numpy as np
import transformers
from sentence_transformers import SentenceTransformer

import tensorglass as tg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat dozed on the warm windowsill.",
    "A kitten is asleep in the sun.",
    "The central bank raised interest rates again.",
    "Borrowing money has become more expensive.",
]


def build_same_shape():
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+", str(SENTENCES).lower())))]
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(config).save_pretrained(folder)
        transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
        return SentenceTransformer(folder, device="cpu")


def median_seconds(encode):
    time.sleep(0.05)  # The other side's threads stop spinning.
    times = []
    for _ in range(15):
        start = time.perf_counter()
        encode(SENTENCES)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        model = SentenceTransformer(NAME, device="cpu")
        trained = True
    except (OSError, ValueError):
        print(f"The Hugging Face hub can't be reached, so this is a model of {NAME}'s shape with random weights.")
        model = build_same_shape()
        trained = False

    start = time.perf_counter()
    embedder = tg.Embedder(model, strict=True)  # It also takes the name.
    embeddings = embedder.encode(SENTENCES)
    ready = time.perf_counter() - start

    if trained:
        print(f"{NAME}: each sentence and its nearest")
        similarities = embedder.similarity(embeddings, embeddings)
        np.fill_diagonal(similarities, -1)
        for sentence, row in zip(SENTENCES, similarities, strict=True):
            print(f"  {sentence:46} {row.max():.2f}  {SENTENCES[row.argmax()]}")
    expected = model.encode(SENTENCES)
    error = np.linalg.norm(embeddings - expected) / np.linalg.norm(expected)
    turns = [(median_seconds(model.encode), median_seconds(embedder.encode)) for _ in range(5)]
    eager, ours = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"\n{embedder.report}\n")
    print(f"Agreement with PyTorch  {error:.1e} relative L2 error")
    print(f"Compile time            {ready:.1f} s")
    print(f"Speed-up                {eager / ours:.1f}x ({ours:.2f} ms against {eager:.2f} ms)")


if __name__ == "__main__":
    main()
