"""Embeds sentences with all-MiniLM-L6-v2, and compares the engine with PyTorch. `make demo` runs this."""

import statistics
import time
import zlib

import torch
import transformers

import tensorglass as tg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat dozed on the warm windowsill.",
    "A kitten is asleep in the sun.",
    "The central bank raised interest rates again.",
    "Borrowing money has become more expensive.",
]


class Embedder(torch.nn.Module):
    """The mean of a sentence's token vectors, at unit length."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1))


def download():
    tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(NAME), transformers.AutoModel.from_pretrained(NAME)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return encoder, batch["input_ids"], batch["attention_mask"]


def build_same_shape():
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    words = [torch.tensor([1000 + zlib.crc32(word.encode()) % 20000 for word in s.split()]) for s in SENTENCES]
    input_ids = torch.nn.utils.rnn.pad_sequence(words, batch_first=True)
    return transformers.BertModel(config), input_ids, (input_ids > 0).long()


def median_seconds(function, inputs):
    time.sleep(0.05)  # The other side's threads stop spinning.
    times = []
    for _ in range(15):
        start = time.perf_counter()
        function(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def main():
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        encoder, *inputs = download()
        trained = True
    except (OSError, ValueError):
        print(f"The Hugging Face hub can't be reached, so this is a model of {NAME}'s shape with random weights.")
        encoder, *inputs = build_same_shape()
        trained = False
    model = Embedder(encoder).eval()

    start = time.perf_counter()
    engine = tg.compile(model, inputs, strict=True)
    embeddings = engine(*inputs)
    ready = time.perf_counter() - start

    if trained:
        print(f"{NAME}: each sentence and its nearest")
        similarity, nearest = (embeddings @ embeddings.T).fill_diagonal_(-1).max(1)
        for sentence, cosine, other in zip(SENTENCES, similarity, nearest, strict=True):
            print(f"  {sentence:46} {cosine:.2f}  {SENTENCES[other]}")
    expected = model(*inputs)
    turns = [(median_seconds(model, inputs), median_seconds(engine, inputs)) for _ in range(5)]
    eager, ours = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"\n{engine.report}\n")
    print(f"Agreement with PyTorch  {(embeddings - expected).norm() / expected.norm():.1e} relative L2 error")
    print(f"Compile time            {ready:.1f} s")
    print(f"Speed-up                {eager / ours:.1f}x ({ours:.2f} ms against {eager:.2f} ms)")


if __name__ == "__main__":
    main()
