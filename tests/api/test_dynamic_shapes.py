"""An engine serves every size that its trace is right for, and refuses the others."""

import math
import random

import pytest
import torch
import transformers
from support.helpers import assert_same
from torch.export import Dim

import tensorglass as tg
from tensorglass.compiler import program_builder as assembly


def dynamic(model, *examples, dim=Dim.AUTO):
    return tg.compile(model, examples, dynamic_shapes=[{0: dim}] * len(examples), strict=True)


def test_random_shapes_compile_nothing(monkeypatch):
    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=40)
    model, sizes = transformers.BertModel(config).eval(), {0: Dim("batch", max=32), 1: Dim("length", max=512)}
    engine = tg.compile(model, (torch.randint(99, (2, 9)),), dynamic_shapes=(sizes,), strict=True)
    monkeypatch.delattr(assembly, "compile_kernel")
    draw = random.Random(0).randint
    for shape in [(1, 1), (32, 1), (1, 512), *((draw(1, 6), draw(1, 200)) for _ in range(30))]:
        ids = torch.randint(99, shape)
        assert_same(engine(ids)[0], model(ids)[0], 1e-4)
    with pytest.raises(tg.InputError, match=r"\[batch, length\].*Dimension 1 must be from 0 to 512, not 513"):
        engine(torch.randint(99, (1, 513)))
    with pytest.raises(tg.InputError, match="length = 0"):
        engine(torch.randint(99, (1, 0)))


def test_a_stated_minimum_holds():
    with pytest.raises(tg.InputError, match="from 2 to 9, not 1"):
        dynamic(torch.exp, torch.randn(4), dim=Dim("n", min=2, max=9))(torch.randn(1))


def test_a_derived_dimension():
    engine = dynamic(lambda x: x.view(-1, 3).sum(1), torch.randn(12), dim=3 * Dim("rows", max=99))
    assert_same(engine(torch.ones(3)), torch.tensor([3.0]))
    with pytest.raises(tg.InputError):
        engine(torch.ones(13))


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (lambda x: x * 2 if x.shape[0] % 2 == 0 else x * 3, 6, 5),
        (lambda x: x * 2 if x.shape[0] == 1 else x * 3, 2, 1),
        (lambda x: x * 2 if x.shape[0] // 4 > 1 else x * 3, 8, 7),
        (lambda x: x.mean() if x.numel() else x.sum(), 1, 0),
        (lambda x: x.sum() / max(x.shape[0], 1), 1, 0),
        (lambda x: x.clamp(-10, 10) if x.shape[0] > 1 else x * 1, 2, 1),
        (lambda x: x.view(-1, 4), 4, 18),
        (lambda x: x + torch.arange(20.0)[: x.shape[0]], 20, 21),
        (lambda x: x[1], 2, 1),
        (lambda x: x[-1], 1, 0),
        (lambda x: x[:2] + 1, 2, 1),
        (lambda x: x[2:] + 1, 4, 1),
        (lambda x: x.argmax(), 1, 0),
        (lambda x: x.squeeze(), 2, 1),
        (lambda x: x * (1 / x.shape[0]), 1, 0),
    ],
)
def test_sizes_that_the_trace_is_wrong_for_are_refused(model, good, bad):
    engine, x = dynamic(model, torch.zeros(16)), torch.randn(good)
    with pytest.raises(tg.InputError):
        engine(torch.randn(bad))
    assert_same(engine(x), model(x))


def test_one_size_that_must_not_pass_another():
    engine = dynamic(lambda x, table: x + table[: x.shape[0]], torch.randn(4), torch.randn(8))
    assert_same(engine(torch.ones(9), torch.ones(9)), torch.full((9,), 2.0))
    with pytest.raises(tg.InputError, match=r"x.shape\[0\] = 9"):
        engine(torch.ones(9), torch.ones(8))


def test_a_question_whose_answer_makes_no_difference_keeps_size_one():
    engine = dynamic(lambda x: x.cumsum(0) if x.shape[0] > 1 else x, torch.randn(5))
    assert_same(engine(torch.ones(1)), torch.ones(1))


def test_floats_that_follow_from_sizes(dynamo):
    def model(x):
        n = x.shape[0]
        return x / n**0.5 + torch.arange(math.ceil(n * 1.15)).sum() * (n / 3)

    for compiled in (dynamic(model, torch.randn(9)), dynamo(model, dynamic=True, options={"strict": True})):
        for x in map(torch.randn, (9, 1, 100, 20)):
            assert_same(compiled(x), model(x))


def test_sizes_of_one_are_tried_together():
    def model(x):
        tall, wide = bool(x.shape[0] > 1), bool(x.shape[1] > 1)
        return x + 1 if tall or wide else x - 1

    engine = tg.compile(model, (torch.ones(3, 4),), dynamic_shapes=([Dim.AUTO] * 2,))
    assert_same(
        [engine(torch.ones(1, 2)), engine(torch.ones(2, 1))], [torch.full((1, 2), 2.0), torch.full((2, 1), 2.0)]
    )
    with pytest.raises(tg.InputError):
        engine(torch.ones(1, 1))


def test_trying_a_size_compares_the_state_and_leaves_it_alone():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1 if x.shape[0] > 1 else 2
            return x * 2

    engine = dynamic(model := Counting(), torch.ones(3))
    assert model.count == 0
    with pytest.raises(tg.InputError):
        engine(torch.ones(1))
