"""`tg.compile` as a user meets it."""

import dataclasses
import re
from collections import namedtuple

import numpy as np
import pytest
import torch
from support.helpers import assert_same, check, run_python
from torch import nn
from torch.export import Dim

import tensorglass as tg

Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extra: dict


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)

    def forward(self, ids, scale):
        return self.head(self.table(ids)) * scale


IDS, SCALE = torch.tensor([[1, 2, 49]]), torch.tensor([0.5, 1.0, 2.0])


@pytest.fixture(scope="module")
def lookup():
    model = Lookup()
    return model, tg.compile(model, (IDS, SCALE), strict=True)


def test_nested_and_keyword_arguments():
    def model(x, batch, *, gain, mode="sum"):
        return Result(
            x * gain + batch["b"][1], {"range": Pair(batch["a"].min(), batch["a"].max()), "mode": mode, "no": None}
        )

    x, y, z = torch.randn(3, 4)
    engine = tg.compile(model, (x, {"a": y, "b": [z, x]}), {"gain": y, "mode": "max"})
    got = engine(y, mode="max", gain=x, batch={"b": (x, z), "a": z})
    assert_same(got.scores, y * x + z)
    assert got.extra == {"range": Pair(z.min(), z.max()), "mode": "max", "no": None}
    with pytest.raises(tg.InputError, match="'mode' should be 'max', but is 'sum'"):
        engine(y, {"b": (x, z), "a": z}, gain=x, mode="sum")
    with pytest.raises(tg.InputError, match=r"'batch.b' should hold 2 items, but holds 1"):
        engine(y, {"b": [x], "a": z}, gain=x, mode="max")


def test_an_exported_program(lookup):
    model, _ = lookup
    engine = tg.compile(torch.export.export(model, (IDS,), {"scale": SCALE}))
    assert_same(engine(IDS, scale=SCALE), model(IDS, SCALE))
    assert {"table", "head"} <= set(engine.tensor_names)


def test_numpy_in_numpy_out(lookup):
    model, engine = lookup
    scale = SCALE.numpy().astype(">f4")
    scale.flags.writeable = False
    got = engine(IDS.numpy().astype(np.uint8), scale)
    assert type(got) is np.ndarray
    assert_same(torch.from_numpy(got), model(IDS, SCALE))


def test_strided_inputs_and_other_integer_widths(lookup):
    model, engine = lookup
    assert_same(engine(IDS.int(), torch.stack([SCALE, -SCALE], 1)[:, 0]), model(IDS, SCALE))
    narrow = tg.compile(lambda x: x + 1, (IDS.int(),))
    assert_same(narrow(IDS), IDS.int() + 1)
    with pytest.raises(tg.InputError, match="'x' should be int32, but is int64 and holds 4294967345"):
        narrow(IDS + 2**32)


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((IDS,), "takes 2 arguments (ids, scale), but the call has no 'scale'"),
        ((IDS, SCALE, SCALE), "the call has 3 positional arguments"),
        ((IDS.T, SCALE), "'ids' should have shape [1, 3], but has [3, 1]"),
        ((IDS[0], SCALE), "It has 1 dimensions, not 2"),
        ((IDS, SCALE.double()), "'scale' should be float32, but is float64"),
        ((IDS.float(), SCALE), "'ids' should be int64, but is float32"),
        ((IDS, SCALE.to("meta")), "'scale' should be on the CPU, but is on meta"),
        ((IDS, SCALE.to_sparse()), "'scale' should be a dense tensor"),
        ((IDS, freed(SCALE)), "'scale' should be a tensor that holds its own elements"),
        ((IDS, [1.0, 2.0, 3.0]), "'scale' should be a tensor, but is a list"),
        ((IDS, None), "'scale' should be a tensor, but is a NoneType"),
        ((IDS.numpy(), SCALE), "'scale' should be a NumPy array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named_with_what_was_expected(lookup, args, message):
    model, engine = lookup
    assert_same(engine(IDS, SCALE), model(IDS, SCALE))
    with pytest.raises(tg.InputError, match=re.escape(message)):
        engine(*args)


@pytest.mark.parametrize("wrong", [50, -1, 2**32 + 1, -(2**63)])
def test_a_bad_index_is_reported_and_the_engine_lives(lookup, wrong):
    model, engine = lookup
    with pytest.raises(
        IndexError, match=rf"Index {wrong} .* size 50, in aten.embedding in 'table' at .*test_engine.py:\d+"
    ):
        engine(torch.tensor([[1, wrong, 3]]), SCALE)
    assert_same(engine(IDS, SCALE), model(IDS, SCALE))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, i: x[i],
        lambda x, i: x[0][i],
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.scatter(1, i[None], 1.0),
    ],
)
def test_every_kind_of_index_is_checked_on_every_thread(model):
    x, index = torch.randn(40, 40), torch.randint(40, (20_001,))
    engine = tg.compile(model, (x, index), strict=True, threads=3)
    for position in (0, 9_999, -1):
        with pytest.raises(tg.IndexOutOfRange, match="Index 40 is out of range"):
            engine(x, index.index_fill(0, torch.tensor(position), 40))


def test_integer_division_by_zero_is_an_error():
    engine = check(lambda a, b: a // b, IDS, IDS)
    with pytest.raises(tg.DivisionByZero, match=r"aten\.floor_divide"):
        engine(IDS, IDS - 2)


def test_dynamic_sizes_are_checked_against_their_range_and_each_other():
    rows = Dim("rows", min=3, max=9)
    engine = tg.compile(lambda x, y: x + y, tuple(torch.randn(2, 4, 2)), dynamic_shapes=({0: rows}, {0: rows}))
    assert_same(engine(torch.ones(9, 2), torch.ones(9, 2)), torch.full((9, 2), 2.0))
    with pytest.raises(tg.InputError, match="Dimension 0 must be from 3 to 9, not 10"):
        engine(*torch.ones(2, 10, 2))
    with pytest.raises(tg.InputError, match=r"'y'.*must be 5, not 6.*dimension 0 of 'x'"):
        engine(torch.ones(5, 2), torch.ones(6, 2))


def test_a_call_that_needs_gradients_runs_in_pytorch_with_one_warning():
    model = Lookup()
    engine = tg.compile(model, (IDS, SCALE))
    ours, theirs = (SCALE.clone().requires_grad_() for _ in range(2))
    with torch.enable_grad():
        assert not engine(IDS, SCALE).requires_grad
        with pytest.warns(tg.TensorglassWarning, match=r"'scale' requires grad.*torch.no_grad") as caught:
            (engine(IDS, ours) + engine(IDS, ours)).sum().backward()
        (2 * model(IDS, theirs)).sum().backward()
    assert len(caught) == 1
    assert_same(ours.grad, theirs.grad)


def test_arguments_that_overlap_a_written_one_get_eagers_answer():
    def bump(upper, lower):
        upper.add_(1)
        return lower * 2

    ours = torch.randn(5, 4)
    theirs = ours.clone()
    engine = tg.compile(bump, (ours[:-1], ours[1:]))
    with pytest.warns(tg.TensorglassWarning, match="shares memory"):
        assert_same(engine(ours[:-1], ours[1:]), bump(theirs[:-1], theirs[1:]))
    assert_same(ours, theirs)


def test_importing_the_package_imports_no_framework():
    assert run_python("import sys, tensorglass; print({'torch', 'llvmlite'} & set(sys.modules))") == "set()\n"
