"""Compiling from several threads, and what `TENSORGLASS_DEBUG` prints."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import check
from torch import nn

import tensorglass as tg


def test_threads_may_compile_at_once():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: check(nn.Linear(4, n).requires_grad_(False), torch.randn(2, 4)), (1, 2, 3)))


@pytest.mark.parametrize("level", range(5))
def test_debug_levels_add_up(level, monkeypatch, capsys):
    monkeypatch.setenv("TENSORGLASS_DEBUG", str(level))
    tg.compile(nn.Linear(3, 2), (torch.tensor([0.5, 1.0, 2.0]),))
    printed = capsys.readouterr().err
    titles = ["1 steps over", "graph as traced", "LLVM IR of matmul", "assembly of tile"]
    assert [title for title in titles if f"=== {title}" in printed] == titles[:level]
