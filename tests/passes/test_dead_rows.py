"""Dead row elimination."""

import pytest
import torch
from support.graphs import HandBuilder, live, run

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.compiler import pipeline
from tensorglass.ir.grouped import GroupedMatMul
from tensorglass.ir.types import DType
from tensorglass.passes.dead_rows import drop_dead_rows


class Classifier(torch.nn.Module):
    def __init__(self, pick, is_causal=False):
        super().__init__()
        self.projections = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
        self.mlp = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 512), torch.nn.GELU())
        self.pick = pick
        self.is_causal = is_causal

    def forward(self, x, bias):
        q, k, v = (linear(x).unflatten(-1, (2, 16)).transpose(1, 2) for linear in self.projections)
        masking = {"is_causal": True} if self.is_causal else {"attn_mask": bias}
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, **masking)
        return self.pick(self.mlp(x + attended.transpose(1, 2).flatten(2)))


def with_and_without_the_pass(model, monkeypatch):
    inputs = torch.randn(3, 20, 32), torch.randn(3, 2, 20, 20)
    engine = tg.compile(model, inputs, strict=True)
    monkeypatch.setattr(pipeline, "drop_dead_rows", lambda graph: graph)
    monkeypatch.setenv("TENSORGLASS_DEBUG", "1")  # Which bypasses the cache.
    full = tg.compile(model, inputs, strict=True)
    torch.testing.assert_close(engine(*inputs), model(*inputs))
    return engine, full, inputs


def flops(engine):
    return sum(step.flops for step in core_of(engine).specializations.current.program.steps)


@pytest.mark.parametrize(
    ("row", "is_causal"),
    [(0, False), pytest.param(-1, False, marks=pytest.mark.long), pytest.param(-1, True, marks=pytest.mark.long)],
)
def test_only_the_row_that_is_read_is_computed_with_the_same_bits(row, is_causal, monkeypatch):
    model = Classifier(lambda x: x[:, row], is_causal).eval()
    engine, full, inputs = with_and_without_the_pass(model, monkeypatch)
    assert flops(engine) < flops(full) / 3
    assert torch.equal(engine(*inputs), full(*inputs))
    with engine.record("mlp") as recording:
        engine(*inputs)
    model.pick = lambda x: x
    torch.testing.assert_close(torch.as_tensor(recording[-1]["mlp"]), model(*inputs))


@pytest.mark.parametrize(
    "pick",
    [lambda x: x[:, 0] + x[:, 1], pytest.param(lambda x: x[:, 0] + x.mean(1), marks=pytest.mark.long)],
    ids=["two", "all"],
)
def test_rows_that_something_else_reads_are_kept(pick, monkeypatch):
    engine, full, _ = with_and_without_the_pass(Classifier(pick).eval(), monkeypatch)
    assert flops(engine) == flops(full)


def test_a_grouped_matmul_keeps_the_rows_that_its_group_sizes_count():
    g = HandBuilder()
    grouped = g.add(GroupedMatMul(), g.input("rows", 6, 8), g.weight("w", 2, 8, 4), g.input("n", 2, dtype=DType.I64))
    (kept,) = live(run(drop_dead_rows, g.finish(g.slice(grouped, 0, 5, 1))), GroupedMatMul)
    assert kept.shape == (6, 4)
