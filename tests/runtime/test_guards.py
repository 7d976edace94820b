"""Guard mode catches a faulty kernel. The operator catalogue shows that it finds none among the real ones."""

import shutil
from dataclasses import replace

import pytest
import torch
from support.helpers import assert_same, check
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu import codegen
from tensorglass.compiler import cache
from tensorglass.schedule.kernels import LoopKernel, MatMulKernel

GUARDS = ["overflow", "underflow"]


@pytest.fixture
def sabotage(monkeypatch, empty_cache):
    def install(kind, emit):
        original = codegen._EMITTERS[kind]
        monkeypatch.setitem(codegen._EMITTERS, kind, lambda frame, kernel: emit(original, frame, kernel))
        cache._cache_in.cache_clear()
        shutil.rmtree(empty_cache, ignore_errors=True)

    return install


def double(x):
    return x * 2


@pytest.mark.parametrize(
    ("guard", "shift", "where"),
    [("overflow", 1, "0 bytes past the end"), ("underflow", -1, "4 bytes before the start")],
)
@pytest.mark.parametrize(("number", "buffer"), [(0, "output buffer 'aten.mul'"), (1, "input buffer 'x'")])
def test_a_read_or_write_that_is_off_by_one_is_reported(sabotage, guard, shift, where, number, buffer):
    def off_by_one(emit, frame, kernel):
        frame.buffers[number] += shift
        return emit(frame, kernel)

    sabotage(LoopKernel, off_by_one)
    x, out = torch.ones(32), torch.zeros(32)
    engine = tg.compile(double, (x,), guard=guard)
    line = double.__code__.co_firstlineno + 1
    for _ in range(2):
        with pytest.raises(
            tg.StrayAccess, match=rf"(?s)Kernel loop_\w+.* {where} of the {buffer}.*test_guards.py:{line}"
        ):
            engine.run((x,), out=out)
    assert not out.any()


def test_scratch_space_is_guarded_too(sabotage):
    def greedy(emit, frame, kernel):
        frame.book("spare", 3)[3] = 0
        return emit(frame, kernel)

    sabotage(MatMulKernel, greedy)
    with pytest.raises(tg.StrayAccess, match=r"aten\.matmul/spare"):
        tg.compile(lambda x: x @ x, (torch.ones(4, 4),), guard="overflow")(torch.ones(4, 4))


@pytest.mark.parametrize("guard", GUARDS)
def test_an_element_that_is_never_written_is_nan(sabotage, guard):
    sabotage(LoopKernel, lambda emit, frame, kernel: replace(emit(frame, kernel), tasks=0))
    assert tg.compile(double, (torch.ones(5),), guard=guard)(torch.ones(5)).isnan().all()


@pytest.mark.parametrize("guard", GUARDS)
def test_the_tuned_kernels_stay_inside_under_each_tiling(each_isa, guard):
    convolutions = nn.Sequential(
        nn.Conv2d(3, 19, 3, 2, 1), nn.Conv2d(19, 19, 3, 1, 1, groups=19), nn.Conv2d(19, 21, 3, 1, 1)
    )
    layer, recurrent = nn.TransformerEncoderLayer(21, 3, 290, batch_first=True).eval(), nn.GRU(21, 5)
    check(
        lambda x: recurrent(layer(convolutions(x).flatten(2).mT))[0].sort().values,
        torch.randn(2, 3, 27, 21),
        guard=guard,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("guard", GUARDS)
def test_state_branches_fallbacks_and_errors_work_as_without(dynamo, guard):
    def model(x, index):
        x[index] += 1
        return torch.cond(x.sum() > 0, torch.exp, torch.neg, (x,)).digamma() + 1

    engine = check(model, torch.rand(5), torch.tensor([1]), guard=guard, strict=False)
    with pytest.raises(IndexError):
        engine(torch.rand(5), torch.tensor([5]))
    norms, batches = [nn.BatchNorm1d(3).train() for _ in range(2)], torch.randn(2, 4, 3)
    compiled = dynamo(norms[0], options={"guard": guard})
    assert_same([compiled(x) for x in batches], [norms[1](x) for x in batches])
    assert_same(norms[0].state_dict(), norms[1].state_dict())
