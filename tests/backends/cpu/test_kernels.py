"""Each kernel against eager PyTorch, under every instruction set's tiling, at sizes that are ragged for all of them."""

import functools
import random
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support.helpers import LONG, assert_same, check, kernel_kinds, with_specials
from torch import nn
from torch.export import Dim

import tensorglass as tg

pytestmark = pytest.mark.usefixtures("each_isa")


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (1, 67, 130), (13, 3, 47), (150, 530, 97), (24, 64, 96)])
def test_linear_with_epilogue(m, k, n):
    layer = nn.Linear(k, n)
    check(lambda x, skip: F.gelu(layer(x)) + skip, torch.randn(m, k), torch.randn(m, n))


def test_batched_matmul_in_every_layout():
    def products(a, b, c):
        return a @ b, a @ c.mT, a.mT @ a, a[0, 0] @ b, a @ b[0, 0], a @ c[0, 0, 0], a[..., ::2] @ b[..., ::2, ::3]

    operands = torch.randn(2, 3, 19, 261), torch.randn(2, 1, 261, 53), torch.randn(1, 3, 21, 261)
    check(products, *(x / 4 for x in operands))


@pytest.mark.parametrize(("queries", "keys", "features"), [(1, 7, 8), (37, 301, 20), (150, 150, 33)])
def test_attention(queries, keys, features):
    def attend(q, k, v, visible, bias):
        f = F.scaled_dot_product_attention
        return (
            f(q, k, v, enable_gqa=True),
            f(q, k, v, is_causal=True, enable_gqa=True, scale=0.7),
            f(q, k, v, visible, enable_gqa=True),
            f(q[:, :2], k, v[..., :5], bias),
        )

    visible = torch.rand(queries, keys) < 0.6
    visible[-1], visible[0, :-1], visible[0, -1] = False, False, queries > 1
    q, k, v = torch.randn(2, 4, queries, features), *torch.randn(2, 2, 2, keys, features)
    engine = check(attend, q, k, v, visible, with_specials(torch.randn(2, 1, 1, keys), -inf))
    assert kernel_kinds(engine).count("attention") == 4


def test_attention_keeps_nan_and_stores_no_score_matrix():
    q, k, v = torch.randn(3, 1, 2, 600, 16)
    q[0, 0, 5, 3] = nan
    engine = tg.compile(lambda *x: F.scaled_dot_product_attention(*x).transpose(1, 2), (q, k, v), threads=2)
    assert_same(engine(q, k, v), ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2))
    assert engine.report.arena_bytes < 600 * 600


@pytest.mark.parametrize("width", [1, 3, 37, 515])
def test_norms_and_softmax(width):
    def rows(x, gain):
        return F.layer_norm(x, (width,), gain, gain), F.rms_norm(x, (width,), gain), x.softmax(-1), x.softmax(0)

    check(rows, torch.randn(21, width) * 3, torch.randn(width))


def test_a_norm_of_a_costly_term_may_overwrite_its_operand():
    def normalize(x):
        return F.layer_norm(x.cumsum(1).tanh(), (19,)).sort().values  # Both ends then lie in the arena.

    check(normalize, torch.randn(5, 19))


ROW_STEPS = (
    lambda x, y: x.tanh(),
    lambda x, y: F.gelu(x),
    lambda x, y: x.sigmoid() * y,
    lambda x, y: x - y.mean(1, keepdim=True),
    lambda x, y: x / (1 + (x * y).abs().amax(1, keepdim=True)),
    lambda x, y: x.softmax(1) + y,
    lambda x, y: F.layer_norm(x, (19,), eps=0.1),
    lambda x, y: F.rms_norm(x, (19,), eps=0.1),
)


@pytest.mark.parametrize("seed", range(25 if LONG else 1))
def test_any_chain_of_row_operators_may_overwrite_its_operand(seed):
    def chains(x):
        generator = random.Random(seed)
        results = []
        for chain in range(8):
            values = [(x + chain).cumsum(1).sin().cumsum(1)]
            for step in generator.choices(ROW_STEPS, k=generator.randint(2, 4)):
                values.append(step(values[-1], generator.choice(values)))
            results.append(values[-1].cumsum(1))
        return results

    check(chains, torch.randn(5, 19), tolerance=1e-4)


def test_reductions_in_every_direction():
    def reduce(x):
        return (
            x.sum(0),
            x.mean((0, 2)),
            x.amax(1),
            x.argmin(2),
            (x > 2).any(-1),
            x.nan_to_num(0, 0, 0).sum(),
            x.cumsum(1),
        )

    check(reduce, with_specials(torch.randn(5, 19, 35), nan, inf), tolerance=1e-4)


def test_embedding_gather_and_scatter():
    def move(table, index):
        return (
            F.embedding(index, table),
            table[:, index[0] - 3],
            table.gather(1, index),
            table.index_add(0, index[1], table[:5]),
        )

    check(move, torch.randn(30, 37), torch.randint(30, (3, 5)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.bool])
def test_a_scatter_into_columns_keeps_the_last_update_or_adds_them_all(dtype):
    def put(table, index, updates):
        return [torch.ops.aten.index_put(table, [None, index], updates.T, adds) for adds in (False, True)]

    table, updates = (torch.randint(-5, 5, shape).to(dtype) for shape in ((37, 6), (5, 37)))
    check(put, table, torch.tensor([4, 0, 4, -1, 2]), updates)


def test_concatenation_and_padding():
    def join(x, y):
        return (
            torch.cat([x, y.exp(), x], 1),
            torch.cat([x] * 6),
            F.pad(x, (2, -1, 1, 0), value=7.0),
            torch.stack([x, x], -1),
        )

    check(join, torch.randn(6, 21), torch.randn(6, 3))


def test_one_dynamic_engine_serves_ragged_sizes():
    layer = nn.TransformerEncoderLayer(24, 3, 50, batch_first=True).eval()
    shapes = ({0: Dim("batch", max=8), 1: Dim("length", max=400)},)
    engine = tg.compile(layer, (torch.randn(2, 9, 24),), dynamic_shapes=shapes, strict=True)
    for batch, length in ((1, 1), (3, 5), (2, 17), (1, 150), (2, 289)):
        x = torch.randn(batch, length, 24)
        assert_same(engine(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.int32], ids=str)
def test_a_narrowing_store_of_one_last_element_writes_nothing_beyond(dtype):
    memory, x = torch.full((40,), 7, dtype=dtype), torch.arange(17)
    tg.compile(lambda out, x: out.copy_(x + 1).sum(), (memory[:17], x))(memory[:17], x)
    assert memory.tolist() == [*range(1, 18), *[7] * 23]


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("causal", [False, True])
def test_attention_whose_tasks_share_copies_of_the_keys(causal):
    q, k, v = torch.randn(3, 8, 197, 10), torch.randn(3, 8, 300, 10), torch.randn(3, 8, 300, 19)
    mask = [] if causal else [torch.rand(197, 300) > 0.3]
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    check(lambda *operands: attend(*operands), q, k, v, *mask, guard="overflow")
