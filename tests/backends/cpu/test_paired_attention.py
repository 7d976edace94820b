"""Attention by Winograd's inner product: its accuracy, the cases in which it falls back, and when it is chosen."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same

import tensorglass as tg

TARGET = "cpu:avx512+fadd"
QUERIES = 70
KEYS = 301  # Two blocks. The second ends with a partial panel and a partial period.


def attend(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias)


def operands(queries=QUERIES, keys=KEYS):
    q = torch.randn(2, 2, queries, 32)
    return q, torch.randn(2, 2, keys, 32), torch.randn(2, 2, keys, 48), torch.zeros(2, 1, 1, keys)


def assert_accurate(engine, q, k, v, bias, size=1.0):
    """Hold the results to float64's, within a few millionths of `size`, which is that of the values that count."""
    want = attend(q.double(), k.double(), v.double(), bias.double())
    assert ((engine(q, k, v, bias) - want).abs() <= 5e-6 * size).all()


@pytest.fixture(scope="module")
def engine():
    return tg.compile(attend, operands(), target=TARGET, guard="overflow")


def test_flat_and_peaked_weights_are_accurate(engine):
    q, k, v, bias = operands()
    for queries in q, q * 0, q * 2, k[:, :, :QUERIES].contiguous():
        assert_accurate(engine, queries, k, v, bias)
    assert_accurate(engine, q, k, v, torch.randn_like(bias) * 3)


def test_the_sizes_of_the_operands_do_not_matter(engine):
    q, k, v, bias = operands()
    for factor in 1e-30, 1e-4, 1e4, 1e30:
        assert_accurate(engine, q * factor, k / factor, v, bias)
    sizes = torch.cat([torch.logspace(-5, 5, 16), torch.logspace(-30, 30, 16), torch.zeros(1), torch.ones(15)])
    assert_accurate(engine, q, k, v * sizes, bias, size=sizes)


def test_outliers_in_keys_that_the_queries_ignore(engine):
    q, k, v, bias = operands()
    k[..., :2] += 1000
    q[..., :2] = 0
    assert_accurate(engine, q, k, v, bias)


@pytest.mark.parametrize("huge", [(7, 3), slice(None, 240)], ids=["one element", "most keys"])
def test_huge_values_of_keys_that_have_no_weight(engine, huge):
    q, k, v, bias = operands()
    bias[..., :240] = -100
    v[0, 0][huge] *= 1e6
    assert_accurate(engine, q, k, v, bias)


def test_one_hot_values_give_the_small_weights_too(engine):
    q, k, v, bias = operands()
    v.copy_(torch.eye(KEYS, 48))
    torch.testing.assert_close(engine(q * 2, k, v, bias), attend(q * 2, k, v, bias), rtol=2e-5, atol=0)


def test_a_query_does_not_depend_on_its_neighbours(engine):
    q, k, v, bias = operands()
    want = engine(q, k, v, bias)
    q[:, :, 1::4] *= 100
    q[:, :, 3::4] = math.nan
    got = engine(q, k, v, bias)
    assert torch.equal(got[:, :, ::2], want[:, :, ::2])
    assert_same(got, attend(q, k, v, bias), tolerance=1e-3)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_values_spread_as_in_eager(engine, special):
    q, k, v, bias = operands()
    bias[1, ..., 100:200] = -math.inf
    k[0, 0, 5, 0] = k[1, 0, 150, 31] = special
    v[0, 1, 290, 17] = v[1, 1, 150, 47] = special
    assert_same(engine(q, k, v, bias), (q @ k.mT / 32**0.5 + bias).softmax(-1) @ v)


def test_a_query_that_sees_no_key_keeps_its_nan(engine):
    q, k, v, bias = operands()
    bias[1] = -math.inf
    q[1, 0, 3, 3] = math.nan
    assert_same(engine(q, k, v, bias), attend(q, k, v, bias))


def test_hidden_keys_change_no_bit_wherever_they_are(engine):
    q, k, v, bias = operands()
    is_hidden = torch.rand(KEYS) < 0.1
    bias[0, ..., is_hidden] = -math.inf
    bias[1] = -math.inf
    want = engine(q, k, v, bias)
    assert_same(want, attend(q, k, v, bias))

    k[:, :, is_hidden] = v[:, :, is_hidden] = 3e38
    order = is_hidden.int().argsort(stable=True)
    assert torch.equal(engine(q, k[:, :, order], v[:, :, order], bias[..., order]), want)


def test_masks_of_the_lowest_float(engine):
    q, k, v, bias = operands()
    bias[0, ..., 200:] = bias[1] = torch.finfo(torch.float32).min
    assert_same(engine(q, k, v, bias), attend(q, k, v, bias))


def test_the_option_turns_pairing_off(engine):
    example = operands()
    plain = tg.compile(attend, example, target="cpu:avx512")(*example)
    assert not torch.equal(engine(*example), plain)
    assert torch.equal(tg.compile(attend, example, target=TARGET, winograd=False)(*example), plain)


def test_causal_results_owe_no_bit_to_later_keys():
    def attend_causally(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v = torch.randn(1, 2, 545, 16), *torch.randn(2, 1, 2, 530, 16)
    engine = tg.compile(attend_causally, (q, k, v), target=TARGET, guard="overflow")
    want = engine(q, k, v)
    assert_same(want, attend_causally(q, k, v))
    k[:, :, 300:] *= 5
    v[:, :, 300:] *= 1000
    assert torch.equal(engine(q, k, v)[:, :, :300], want[:, :, :300])


@pytest.mark.long
@pytest.mark.parametrize("causal", [False, True])
def test_dynamic_sizes_and_thread_counts(causal):
    def model(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, None if causal else bias, is_causal=causal)

    queries, keys = (torch.export.Dim(name, min=0, max=1000) for name in ("queries", "keys"))
    shapes = ({2: queries}, {2: keys}, {2: keys}, {3: keys})
    one, many = (
        tg.compile(model, operands(400, 401), dynamic_shapes=shapes, target=TARGET, threads=threads, guard=guard)
        for threads, guard in ((1, "overflow"), (7, None))
    )
    for sizes in (1, 1), (0, 9), (9, 0), (17, 5), (33, 256), (800, 257), (100, 770), (900, 900):
        example = operands(*sizes)
        assert_same(one(*example), model(*example))
        assert torch.equal(many(*example), one(*example))
