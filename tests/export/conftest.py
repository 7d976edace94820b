import sys

import pytest
import torch
from support.exports import export

import tensorglass as tg

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


class Tagger(torch.nn.Module):
    """Has an index to check, and enough work at 64 tokens for the thread pool."""

    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(1000, 128)
        self.head = torch.nn.Linear(128, 96)

    def forward(self, tokens, weights):
        scores = self.head(self.words(tokens) * weights[..., None])
        return scores.softmax(-1), scores.argmax(-1)


@pytest.fixture(scope="session")
def tagger():
    """An engine with two dynamic sizes."""
    torch.manual_seed(0)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=128)}
    example = torch.randint(1000, (2, 32)), torch.rand(2, 32)
    with torch.no_grad():
        return tg.compile(Tagger().eval(), example, dynamic_shapes=(sizes, sizes), threads=2)


@pytest.fixture(scope="session")
def tagger_folder(tagger, tmp_path_factory):
    return export(tagger, tmp_path_factory.mktemp("tagger") / "export")
