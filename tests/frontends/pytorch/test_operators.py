"""PyTorch's semantics at the edges: special values, integers, types and strides."""

from math import nan

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import assert_same, check, with_specials

import tensorglass as tg


def test_special_values_pass_through_pointwise_operators():
    def apply(x, y):
        activations = (
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
            F.silu(x),
            x.sigmoid(),
            x.tanh(),
            x.relu(),
            F.softplus(x),
        )
        return (
            *activations,
            x.maximum(y),
            x.clamp(-1, 1),
            x.log(),
            x.exp(),
            x.rsqrt(),
            x**3,
            x // y,
            x % y,
            x.sin(),
            x.sign(),
        )

    check(
        apply,
        with_specials(torch.randn(200) * 4, nan, 0.0, -0.0, 95, -95, 1e10),
        with_specials(torch.randn(200), nan, 0.0),
    )


def test_the_sign_of_zero_survives():
    check(
        lambda x: (1 / (x + 0.0), 1 / -x, 1 / (0.0 - x), 1 / (x * 1), 1 / x.relu()),
        torch.tensor([0.0, -0.0]),
        tolerance=0,
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_and_divide_as_in_pytorch(dtype):
    def apply(a, b):
        return (
            a // b,
            a % b,
            a.fmod(b),
            a.div(b, rounding_mode="trunc"),
            a / b,
            a * 77 + 100,
            -a,
            a.abs(),
            ~a & b,
            a.sum(),
        )

    a, b = torch.randint(-128, 128, (2, 70)).to(dtype)
    check(apply, a, b.masked_fill(b == 0, 1), tolerance=0)


def test_dividing_the_lowest_integer_by_minus_one_does_not_trap():
    lowest = torch.full((3,), -(2**63))
    assert_same(tg.compile(lambda a, b: a // b, (lowest, lowest))(lowest, torch.full((3,), -1)), lowest)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_converts_exactly(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    halfway = (every.float() + every.roll(1).float()) / 2
    check(lambda x, y: (x.float(), y.to(dtype), (y * 1.001).to(dtype)), every, halfway, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2**-6), (torch.float16, 2**-9)]
)
def test_other_float_types(dtype, tolerance):
    model = torch.nn.Sequential(torch.nn.Linear(20, 33), torch.nn.GELU(), torch.nn.LayerNorm(33), torch.nn.Softmax(-1))
    check(model.to(dtype), torch.randn(5, 20, dtype=dtype), tolerance=tolerance)


def test_empty_and_rank_0_tensors():
    def apply(empty, scalar):
        return (
            empty.sum(1),
            empty.mean(1),
            empty @ empty.T,
            empty + 1,
            scalar.cumsum(0),
            scalar.softmax(0),
            scalar.argmax(),
        )

    check(apply, torch.zeros(3, 0), torch.randn(()))


def test_a_long_sum_stays_accurate():
    x = 0.1 + torch.rand(2**21) * 1e-4
    assert_same(tg.compile(torch.sum, (x,))(x).double(), x.double().sum(), 1e-7)


def test_outputs_have_eagers_strides_and_their_own_memory():
    x = torch.randn(4, 6)
    outputs = tg.compile(lambda x: (x, x + 1, x + 1, x.T * 2), (x,))(x)
    assert len({t.data_ptr() for t in (x, *outputs)}) == 5
    assert outputs[3].stride() == (x.T * 2).stride()


STEPS = {
    "transpose": lambda x: x.transpose(0, -1),
    "rotate": lambda x: x.movedim(0, -1),
    "flatten": lambda x: x.reshape(x.shape[0], -1),
    "regroup": lambda x: x.reshape(x.shape[::-1]),
    "slice": lambda x: x[..., x.shape[-1] // 3 :: 2],
    "flip": lambda x: x.flip(-1),
    "expand": lambda x: x[None].expand(2, *x.shape) if x.ndim < 4 else x,
    "roll": lambda x: x.roll(1, -1),
    "pad": lambda x: F.pad(x, (1, 2), value=0.5),
    "join": lambda x: torch.cat([x, -x]),
    "tanh": lambda x: (x * 2).tanh() + x,
    "centre": lambda x: x - x.mean(-1, keepdim=True),
    "peak": lambda x: x - x.amax(0),
    "fold": lambda x: x.mean(1) if x.ndim > 1 else x,
    "softmax": lambda x: x.softmax(-1) * 3,
    "gram": lambda x: x @ x.mT / x.shape[-1] if x.ndim > 1 else x,
    "pick": lambda x: x[..., torch.arange(5) * 3 % x.shape[-1]],
    "overwrite": lambda x: x.select_scatter(x[-1] * 2, 0, 0),
}


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from([1, 2, 3, 6, 17]), min_size=1, max_size=3),
    st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=8),
)
def test_random_chains_of_views_and_reductions(shape, names):
    def chain(x):
        for name in names:
            x = STEPS[name](x)
        return x

    torch.manual_seed(0)
    check(chain, torch.randn(shape), tolerance=1e-4)
