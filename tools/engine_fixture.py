"""Writes tests/fixtures/ for the current format. A released format's files are never written again."""

import pathlib

import tokenizers
import torch
import transformers

import tensorglass as tg
from tensorglass.frontends.pytorch import sources
from tensorglass.program.container import FORMAT_VERSION

# It has every kind of operator that a graph can hold. It is built from text so that the file names no real path.
SOURCE = """
import torch
from torch import nn

class Fixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(5, 4), nn.Conv1d(4, 4, 3, padding=1), nn.LayerNorm(4)
        self.memory, self.head = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(2))
        for number, weight in enumerate(self.parameters()):
            weight.data.copy_(torch.arange(weight.numel()).add(number).sin().view_as(weight))

    def forward(self, tokens):
        self.calls[:1] += 1
        x = self.norm(self.mix(self.table(tokens).mT).mT)
        x = nn.functional.scaled_dot_product_attention(x, x, x, tokens[:, None] > 0)
        x = nn.functional.rms_norm(nn.functional.gelu(self.head(self.memory(x)[0])), (4,)).softmax(-1)
        x = torch.cond(tokens.sum() > 3, torch.sin, torch.cos, (x.cumsum(1) + torch.arange(4),))
        return {"scores": torch.cat([x, x.sort().values], -1), "calls": self.calls * 1}
"""


def model():
    exec(compile(SOURCE, "fixture.py", "exec"), scope := {"__name__": "fixture"})
    return scope["Fixture"]().eval()


def language_model():
    config = transformers.GPT2Config(vocab_size=4, n_embd=16, n_inner=16, n_layer=1, n_head=1, n_positions=8)
    config.bos_token_id = config.eos_token_id = None
    made = transformers.GPT2LMHeadModel(config).eval()
    for number, weight in enumerate(made.parameters()):  # Each block of these is exact in four bits.
        weight.data.copy_(torch.arange(weight.numel()).add(number).square().remainder(3).sub(0.5).view_as(weight) / 4)
    return made


def save_language_model(path):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate("abcd")}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    sources.users_line = lambda trace: ("fixture.py", 1)  # So that this file too names no real path.
    tg.LanguageModel(language_model(), "int4", tokenizer=tokenizer, target="cpu:avx2").save(path)


if __name__ == "__main__":
    path = pathlib.Path(__file__).parents[1] / f"tests/fixtures/format-{FORMAT_VERSION}.tg"
    example, shapes = (torch.ones(2, 3, dtype=torch.int64),), ({0: torch.export.Dim("batch")},)
    tg.compile(model(), example, dynamic_shapes=shapes, target="cpu:avx2").save(path)
    save_language_model(path.with_name(f"language-{FORMAT_VERSION}.tg"))
