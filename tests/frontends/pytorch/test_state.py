"""What a model carries from one call to the next becomes the engine's state, or is refused by name."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from support.helpers import assert_same
from torch import nn

import tensorglass as tg
from tensorglass.api.engine import core_of


class Scripted(nn.Module):
    """A module with the given attributes, whose forward is `step(self, x)`."""

    def __init__(self, step, buffers=None, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.step(self, x)


def check_stream(model, shape=(2, 3), **options):
    """Hold an engine to eager over several calls, and the model and the inputs to what they were."""
    reference = copy.deepcopy(model)
    chunks = torch.randn(6, *shape)
    engine = tg.compile(model, (chunks[0],), strict=True, **options)
    for chunk in chunks:
        expected = reference(chunk.clone())
        given = chunk.clone()
        assert_same(engine(given), expected)
        assert_same(given, chunk)
        assert_same(model(given), expected)
    return engine


def accumulate(self, x):
    self.total = self.total * 0.5 + x
    return self.total


def swap(self, x):
    self.a, self.b = self.b, self.a + x
    return self.a - x


def delay(self, x):
    oldest = self.c
    self.c = self.b
    self.b = self.a
    self.a = x
    return oldest + 1


def in_tuple(self, x):
    h, c = self.pair
    self.pair = (h + c, c * 0.5 + x)
    return h


def in_dict(self, x):
    self.held["h"] = self.held["h"] + x
    return self.held["h"] * 2


def in_helper(self, x):
    self.helper.h = self.helper.h + x
    return self.helper.h * 2


def in_queue(self, x):
    result = sum(self.recent)
    self.recent.append(x * 2)
    return result


def written_then_replaced(self, x):
    self.total += 1
    self.total = self.total * x
    return self.total + 1


def counted_in_place(self, x):
    self.calls += 1
    return x * self.calls


def written_through_a_view(self, x):
    self.rows[0].add_(x[0])
    return self.rows + x


def from_none(self, x):
    y, self.hidden = self.lstm(x, self.hidden)
    return y


def created_then_written(self, x):
    if not hasattr(self, "total"):
        self.total = torch.zeros_like(x)
    self.total += x
    return self.total * 2


def ones():
    return torch.ones(2, 3)


STATEFUL = {
    "attribute": lambda: Scripted(accumulate, total=ones()),
    "buffer": lambda: Scripted(accumulate, {"total": ones()}),
    "buffer-after-none": lambda: Scripted(accumulate, {"unset": None, "total": ones(), "other": ones()}),
    "nested-buffers": lambda: nn.Sequential(*(Scripted(accumulate, {"total": ones()}) for _ in range(2))),
    "swapped-buffers": lambda: Scripted(swap, {"a": ones(), "b": ones() * 3}),
    "one-tensor-twice": lambda: Scripted(swap, **dict.fromkeys("ab", ones())),
    "delay-line": lambda: Scripted(delay, a=ones(), b=ones() * 2, c=ones() * 3),
    "tuple": lambda: Scripted(in_tuple, pair=(ones(), ones())),
    "dict": lambda: Scripted(in_dict, held={"h": ones()}),
    "helper": lambda: Scripted(in_helper, helper=types.SimpleNamespace(h=ones())),
    "deque": lambda: Scripted(in_queue, recent=collections.deque([ones(), ones() * 2], maxlen=2)),
    "written-then-replaced": lambda: Scripted(written_then_replaced, total=ones()),
    "counted-in-place": lambda: Scripted(counted_in_place, calls=torch.zeros(())),
    "written-through-a-view": lambda: Scripted(written_through_a_view, rows=ones()),
    "starts-as-none": lambda: Scripted(from_none, lstm=nn.LSTM(3, 4), hidden=None),
    "starts-as-a-number": lambda: Scripted(accumulate, total=0),
    "starts-as-one-zero": lambda: Scripted(accumulate, total=torch.zeros(1)),
    "starts-missing": lambda: Scripted(created_then_written),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_reassigned_tensor_is_state(name):
    check_stream(STATEFUL[name]())


def test_a_function_keeps_state_in_its_closure():
    total = torch.zeros(2)

    def add(x):
        nonlocal total
        total = total + x
        return total * 1

    engine = tg.compile(add, (torch.ones(2),))
    assert [engine(torch.ones(2))[0].item() for _ in range(3)] == [1, 2, 3]
    assert_same(total, torch.zeros(2))


def test_state_is_saved_and_the_chunks_may_vary_in_length(tmp_path):
    def smooth(self, x):
        x = torch.cat([self.tail, x])
        self.tail = x[-1:]
        return x[1:] + x[:-1]

    model = Scripted(smooth, tail=torch.zeros(1))
    engine = tg.compile(model, (torch.randn(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for length in (3, 6, 2):
        x = torch.randn(length)
        assert_same(engine(x), model(x))
        engine.save(tmp_path / "a.tg")
        engine = tg.load(tmp_path / "a.tg")


@pytest.mark.parametrize("name", ["attribute", "deque", "counted-in-place"])
def test_comparing_leaves_the_models_state_as_it_was(name):
    model = STATEFUL[name]()
    untouched = copy.deepcopy(model)
    x = torch.randn(2, 3)
    tg.compare(tg.compile(model, (x,)), model, (x,))
    assert_same(model(x), untouched(x))


def fill_buffer(self, x):
    if self.table is None:
        self.table = torch.arange(3.0)
    return x + self.table


def register_buffer(self, x):
    if not hasattr(self, "table"):
        self.register_buffer("table", torch.arange(3.0))
    return x + self.table


def grow_table(self, x):
    if len(self.table) < x.shape[1]:
        self.table = torch.arange(x.shape[1]).to(x)
    return x + self.table


def count_and_keep(self, x):
    self.calls += 1
    self.last = x * 2
    self.log.append(x)
    return x + 1


def move_to_device(self, x):
    self.table = self.table.to(x.device)
    return x + self.table


STATELESS = {
    "none-buffer": lambda: Scripted(fill_buffer, {"table": None}),
    "none-buffer-beside-another": lambda: Scripted(fill_buffer, {"table": None, "other": ones()}),
    "nested-none-buffer": lambda: nn.Sequential(Scripted(fill_buffer, {"table": None})),
    "new-buffer": lambda: Scripted(register_buffer),
    "growing-buffer": lambda: Scripted(grow_table, {"table": torch.zeros(1)}),
    "never-read": lambda: Scripted(count_and_keep, calls=0, last=ones(), log=[]),
    "moved": lambda: Scripted(move_to_device, table=ones()),
}


@pytest.mark.parametrize("name", STATELESS)
def test_a_cache_or_a_record_is_no_state_and_overwrites_nothing(name):
    engine = check_stream(STATELESS[name]())
    assert not core_of(engine).specializations.current.state


def test_records_that_are_only_handed_on_fix_no_size():
    def record(self, x):
        self.previous, self.last = self.last, x * 2
        return x + 1

    model = Scripted(record, previous=ones(), last=ones())
    engine = tg.compile(model, (ones(),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert_same(engine(torch.zeros(5, 3)), torch.ones(5, 3))


def grow(self, x):
    self.kept = torch.cat([self.kept, x])
    return self.kept.sum(0)


def count(self, x):
    self.kept += 1
    return x * self.kept


def warm_up(self, x):
    self.kept += 1
    return x if self.kept < 50 else x * 2


def count_in_array(self, x):
    self.kept[0] += 1
    return x * float(self.kept[0])


def append(self, x):
    self.kept.append(x)
    return sum(self.kept)


def keep_in_new_helper(self, x):
    if not self.kept:
        self.kept.append(types.SimpleNamespace(total=torch.zeros_like(x)))
    return accumulate(self.kept[0], x)


def remember_first(self, x):
    if self.kept is None:
        self.kept = x.mean()
    return x - self.kept


def average(self, x):
    self.kept = x if self.kept is None else (self.kept + x) / 2
    return self.kept + 1


@pytest.mark.parametrize(
    ("step", "start"),
    [
        (grow, torch.zeros(0, 3)),
        (count, 0),
        (warm_up, 0),
        (count_in_array, np.zeros(1)),
        (append, []),
        (keep_in_new_helper, []),
        (remember_first, None),
        (average, None),
    ],
)
def test_what_cannot_be_state_is_refused_by_name(step, start):
    model = nn.Sequential(Scripted(step, kept=start))
    before = repr(start)
    with pytest.raises(tg.CaptureError, match=r"(?s)'0\.kept.*torch\.compile"):
        tg.compile(model, (torch.zeros(2, 3),))
    assert model[0].kept is start
    assert repr(start) == before


def test_a_counter_in_a_closure_is_refused_by_name():
    calls = 0

    def scale(x):
        nonlocal calls
        calls += 1
        return x * calls

    with pytest.raises(tg.CaptureError, match="'calls'"):
        tg.compile(scale, (torch.ones(2),))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_an_exported_program_that_writes_a_buffer_to_an_input_leaves_the_input_alone():
    x = torch.randn(2, 3)
    program = torch.export.export(Scripted(fill_buffer, {"table": None}), (x,))
    given = x.clone()
    assert_same(tg.compile(program)(given), x + torch.arange(3.0))
    assert_same(given, x)
