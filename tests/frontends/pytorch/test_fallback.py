import itertools

import pytest
import torch
from support.helpers import assert_same, check
from torch import nn

import tensorglass as tg
from tensorglass.program.program import HostStep


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Block(nn.Module):
    def forward(self, x):
        return twice(x.relu()).tanh()


def fallbacks(engine):
    return [(fallback.operator, fallback.reason) for fallback in engine.report.fallbacks]


def test_the_report_gives_the_reason_the_module_and_the_line():
    engine = check(nn.Sequential(nn.Linear(4, 4), Block()), torch.randn(3, 4), strict=False)
    line = Block.forward.__code__.co_firstlineno + 1
    (fallback,) = engine.report.fallbacks
    assert (fallback.operator, fallback.module, fallback.file, fallback.line) == ("tests.twice", "1", __file__, line)
    assert f"tests.twice in '1' at {__file__}:{line}: there is no kernel for it" in str(engine.report)


def test_strict_raises_and_names_the_operator():
    with pytest.raises(tg.UnsupportedOperator, match=r"tests.twice at .*test_fallback.py:\d+"):
        tg.compile(Block(), (torch.randn(3),), strict=True)


def test_the_line_is_the_innermost_of_the_users_functions():
    def helper(x):
        return twice(x)

    (fallback,) = tg.compile(lambda x: helper(x + 1), (torch.randn(3),)).report.fallbacks
    assert (fallback.file, fallback.line) == (__file__, helper.__code__.co_firstlineno + 1)


def test_native_steps_gather_into_few_clusters_without_a_cycle():
    def model(x):
        total = x
        for n in range(3):
            native = (x + n).exp()
            total = total + twice(native) * native  # Native on both sides of the fallback, and around it.
        return total

    steps = check(model, torch.randn(5), strict=False)._core.specializations.runner.program.steps
    assert [hosted for hosted, _ in itertools.groupby(isinstance(step, HostStep) for step in steps)] == [
        False,
        True,
        False,
    ]


def test_allow_and_deny_lists_where_deny_wins():
    def model(x):
        return x.relu().tanh().exp()

    x = torch.randn(5)
    assert fallbacks(check(model, x, strict=False, deny=[torch.ops.aten.tanh])) == [
        ("aten.tanh", "it is on the deny list")
    ]
    assert fallbacks(check(model, x, strict=False, allow=["relu", "aten::tanh"], deny=["aten.tanh.default"])) == [
        ("aten.tanh", "it is on the deny list"),
        ("aten.exp", "it is not on the allow list"),
    ]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.unique().exp().sum() + x,
        lambda x: (x.unique(), x + 1),
        lambda x: torch.fft.ifft(torch.fft.fft(x + 1) * 2).real * 3,
        lambda x: x * (x.sum().item() + 1),
        lambda x: torch.linalg.qr(x + 1)[1].abs(),
    ],
)
def test_values_that_kernels_cannot_hold_stay_with_pytorch(model):
    assert check(model, torch.randn(6, 6), strict=False).report.fallbacks


def test_random_operators_keep_their_order_and_are_never_merged():
    def model(x):
        torch.rand(3)
        return torch.rand_like(twice(x).exp()) - torch.rand(5) - torch.rand(5)

    x = torch.randn(5)
    engine = tg.compile(model, (x,))
    torch.manual_seed(1)
    got = engine(x)
    torch.manual_seed(1)
    assert_same(got, model(x))


def test_a_fallbacks_view_does_not_point_into_the_arena():
    engine = tg.compile(lambda x: (x + 1).t(), (torch.zeros(2, 3),), deny=["aten.t"])
    first = engine(torch.zeros(2, 3))
    engine(torch.ones(2, 3))
    assert_same(first, torch.ones(3, 2))


def test_an_error_in_a_fallback_reaches_the_caller_and_the_engine_lives():
    engine = tg.compile(lambda x: torch.linalg.cholesky(x * 1.0 + 0) + 1, (torch.eye(2),))
    with pytest.raises(torch.linalg.LinAlgError):
        engine(-torch.eye(2))
    assert_same(engine(torch.eye(2)), torch.eye(2) + 1)
