"""In-place writes: those that nothing observes cost no second trace, and all give eager's results."""

import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.helpers import LONG, assert_same, check, hooked
from torch import nn
from torch.export import ExportedProgram

import tensorglass as tg


@pytest.fixture
def second_trace():
    with mock.patch.object(
        ExportedProgram, "run_decompositions", autospec=True, side_effect=ExportedProgram.run_decompositions
    ) as spy:
        yield spy


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.drop = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True), nn.Dropout(inplace=True)

    def forward(self, x):
        y = self.conv(x)
        y += x
        return self.drop(F.hardswish(self.act(y), inplace=True).flatten(1))


def test_writes_to_fresh_results_are_traced_once(second_trace):
    model, x = Residual().eval(), torch.randn(3, 4, 5, 5)
    engine = tg.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=True)
    for batch in x, x[:1], x.repeat(2, 1, 1, 1):
        with engine.record("conv") as recording:
            assert_same(engine(batch), model(batch))
        assert_same(torch.tensor(recording[0]["conv"]), model.conv(batch))
    assert not second_trace.called


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.relu_(),
        lambda x: x.view(-1).relu_() + 1,
        lambda x: ((y := x + 1).t(), y.relu_()),
        lambda x: ((y := x + 1)[1:].relu_(), y),
        lambda x: ((parts := (y := x + 1).split(2)), y.relu_(), parts[1] * 2),
        lambda x: (F.dropout(y := x + 1, training=False).relu_(), y),
        lambda x: (x + 1)[:2].relu_().as_strided((4, 4), (4, 1)),
        lambda x: (x + 1).lt_(0.5),
        lambda x: (x + 1).pow_(2),
        lambda x: (x + 1).add_(x.double()),
    ],
)
def test_writes_that_show_are_functionalized(model, second_trace):
    check(model, torch.randn(4, 4))
    assert second_trace.called


@pytest.mark.parametrize(
    "alias",
    [
        *(nn.Dropout().eval(), nn.Dropout(0), nn.Dropout2d().eval(), nn.AlphaDropout().eval()),
        *(lambda x: x.unsafe_chunk(2, -1)[1], lambda x: torch.unsafe_split(x, 1, 1)[0]),
        *(lambda x: x.unsafe_split_with_sizes([1, 1])[0], lambda x: torch.unsafe_chunk(input=x, chunks=2)[0]),
        *(lambda x: torch.ops.aten.unsafe_split(x, 1)[1], lambda x: x.type_as(x)),
        *(lambda x: torch.einsum("abii->abi", x), lambda x: torch.einsum("abij->baji", x)),
    ],
)
def test_operators_that_return_their_inputs_memory_without_saying_so(route, alias):
    def model(x):
        y = x + 1
        alias(y).relu_()
        alias(x).mul_(2)
        return y * 3

    ours, theirs = (x := torch.randn(2, 2, 3, 3)).clone(), x.clone()
    assert_same((route(model, x)(ours), ours), (model(theirs), theirs))


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, lambda x: x.flatten(1)])
def test_a_size_at_which_a_written_copy_would_be_a_view_is_refused(copy):
    def model(x):
        y = x + 1
        return copy(y.mT).relu_(), y * 2

    sizes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    engine = tg.compile(model, (torch.randn(2, 3, 4),), dynamic_shapes=(sizes,))
    assert_same(engine(x := torch.randn(1, 5, 4)), model(x))
    with pytest.raises(tg.InputError, match=r"a write would pass through the copy at .*test_in_place.py"):
        engine(torch.randn(2, 1, 4))


@pytest.mark.parametrize("write", [torch.Tensor.relu_, torch.Tensor.zero_])
def test_a_view_in_place_of_a_copy_is_served_where_no_result_shows_it(write):
    def model(x):
        q, k = (x + 1).chunk(2, -1)
        return write(q.contiguous()) + k

    engine = tg.compile(model, (torch.randn(3, 4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert_same(engine(x := torch.randn(1, 4)), model(x))


class WritesThroughViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.row, self.turned, self.same = nn.ReLU(inplace=True), nn.SiLU(inplace=True), nn.Identity()

    def forward(self, x):
        y = self.first(x)
        row = self.row(y[0]) * 2
        turned = self.turned(y.t()) * 2
        y[1].neg_()
        return self.last(self.same(y)) + row + turned


def test_module_outputs_that_were_written_through_views():
    model, x = WritesThroughViews(), torch.randn(4, 4)
    engine = check(model, x)
    with engine.record("*") as recording:
        engine(x)
    for name, want in hooked(model, x).items():
        assert_same(torch.tensor(recording[0][name]), want)
    assert tg.compare(engine, model, (x,)).first is None


def test_a_write_to_the_source_of_a_meshgrid(route):
    def model(x):
        grid = torch.meshgrid(y := x + 1, y, indexing="ij")
        y.neg_()
        return grid[0] * 2

    assert_same(route(model, x := torch.randn(4))(x), model(x))


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.view(2, 2)])
def test_a_write_to_a_tensor_that_is_no_buffer_makes_it_state(part):
    count = torch.zeros(4)
    engine = tg.compile(lambda x: part(count).add_(1) * x, (torch.ones(()),))
    for calls in (1.0, 2.0, 3.0):
        assert_same(engine(torch.ones(())), part(torch.full((4,), calls)))
    assert not count.any()


def test_a_users_exported_program_is_left_as_it_is():
    program = torch.export.export(Residual().eval(), (x := torch.randn(3, 4, 5, 5),))
    before = str(program)
    assert_same(tg.compile(program)(x), program.module()(x))
    assert str(program) == before


def test_random_mixes_of_views_and_writes(second_trace):
    steps = [
        *(lambda a, b: a + b, lambda a, b: a.sin(), lambda a, b: a.t(), lambda a, b: a.contiguous()),
        *(lambda a, b: a.relu_(), lambda a, b: a.add_(b * 2), lambda a, b: a.mul_(-3), lambda a, b: a[:].detach()),
    ]
    count = 1000 if LONG else 40
    for draw in map(random.Random, range(count)):
        plan = [(draw.choice(steps), draw.randint(1, 2), draw.randint(1, 2)) for _ in range(5)]
        kept = [*(draw.random() < 0.2 for _ in range(6)), True]

        def model(x, plan=plan, kept=kept):
            values = [x, x.cos()]
            for step, first, second in plan:
                values.append(step(values[-first], values[-second]))
            return list(itertools.compress(values, kept))

        check(model, torch.randn(3, 3))
    assert 0 < second_trace.call_count < count
