"""Random programs with views, mutation, broadcasting and ragged sizes, against eager PyTorch.

All values are small whole numbers, so sums are exact in any order and the results must be equal.
"""

import collections
import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support.helpers import LONG, assert_same
from support.plan_checker import check_engine
from torch.export import Dim

import tensorglass as tg

SIZES = st.sampled_from([1, 2, 3, 5, 17, 35])
DTYPES = st.sampled_from(["float32", "float32", "float32", "float64", "int64", "int32"])
MAX_ELEMENTS = 50_000

# `x` and `y` are earlier values, `d` and `e` are axes, and `n` is a small number.
VIEWS = """
    x.transpose(d, e) | x.unsqueeze(d) | x.flatten(min(d, e), max(d, e)) | x.select(d, n - 2) | x.diagonal(n - 1, d, e)
    x.movedim(d, 0)[n:] | x.movedim(d, 0)[:-n] | x.movedim(d, 0)[::n] | x.reshape(-1, x.shape[d]) | x.chunk(2, d)[-1]
    x.unsqueeze(d).expand_as(x.unsqueeze(d).repeat_interleave(n, d)) | x.unfold(d, n, 3) | x.contiguous() | x.clone()
"""
POINTWISE = """
    x + y | x * y % 7 | x - y.amax(d, True) | torch.maximum(x, y) | torch.where(x > y, x, n) | x.relu() | -x.abs()
    x.unsqueeze(d) - x.unsqueeze(e) | x // n | x.long() | x.float() | (x > 0).float() | x.clamp(-n, n) | x.tril(n - 2)
"""
MOVES = """
    torch.cat([x, x + 1, x], d) | torch.cat([x] * 5, d) | torch.stack([x, y], d) | x.flip(d) | x.roll(n, d)
    F.pad(x, (n, -1), value=3) | F.pad(x, (1, n), "replicate") | x.repeat(n, *[1] * x.dim())
    x.unfold(d, n, 1) + 1 | x.gather(d, x.long() % x.shape[d]) | x.index_select(d, y.flatten()[:4].long() % x.shape[d])
    x.scatter_add(d, x.long() % x.shape[d], x) % 11 | x.scatter_reduce(d, x.long() % x.shape[d], -x, "amax")
"""
LAYERS = """
    x.sum(d) % 13 | x.sum((d, e), True) % 13 | x.amax(d, True) | x.argmin(d) | x.cumsum(d) % 13 | x.sum() % 13
    x.sort(dim=d, stable=True)[n % 2] | x @ x.mT % 13 | x @ y % 13 | x.mT @ x % 13
    (x.unsqueeze(-1) - y.flatten()[:3]).abs().sum(-1) % 13
    x + (x.unsqueeze(-2) * x.unsqueeze(-3)).sum(-1).amax(-1, True) % 7
    F.conv1d(x, x[:2, :, :n].clone(), padding=1) % 13 | F.max_pool1d(x, n, 2) | F.max_pool2d(x, 3, n, 1)
"""
WRITES = """
    x.add_(n) | x.copy_(y.clone()) | x.mul_(-1) | x.fill_(n) | x.sub_(y.amin()) | x.masked_fill_(x > 0, n)
    x.copy_(x.flip(d)) | x.index_fill_(d, y.flatten()[:2].long() % x.shape[d], n) | x.select(d, 0).zero_()
"""
FAMILIES = [
    [step.strip() for step in text.strip().replace("\n", "|").split("|")]
    for text in (VIEWS, VIEWS, POINTWISE, MOVES, LAYERS, WRITES)
]


def run(steps, *inputs):
    values = list(inputs)
    for text, x, y, d, e, n in steps:
        x, y, rank = values[x], values[y], max(values[x].dim(), 1)
        values.append(eval(text, {"torch": torch, "F": F, "x": x, "y": y, "d": d % rank, "e": e % rank, "n": n}))
    return values[len(inputs) :]


def inputs_of(shapes, dtypes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randint(-4, 5, shape, generator=generator).to(getattr(torch, dtype))
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


@st.composite
def programs(draw):
    shape = draw(st.lists(SIZES, min_size=1, max_size=3))
    shapes, dtypes = (
        [shape, [draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, 1)) :]]],
        draw(st.tuples(DTYPES, DTYPES)),
    )
    steps, choose = [], draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(4, 30))):
        count = len(steps) + 2
        x = choose.choice([count - 1, choose.randrange(count)])
        text = choose.choice(choose.choice(FAMILIES))
        step = (text, x, choose.randrange(count), choose.randrange(4), choose.randrange(4), choose.randint(1, 3))
        with contextlib.suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError):
            inputs = inputs_of(shapes, dtypes, 0)
            values = inputs + run([*steps, step], *inputs)
            if values[-1].numel() <= MAX_ELEMENTS and not (text in FAMILIES[-1] and has_overlap(values[x])):
                steps.append(step)
    note("\n".join(map(str, steps)))
    return steps, shapes, dtypes, choose.sample(range(len(steps)), min(len(steps), 2))


def has_overlap(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return len(places.unique()) < x.numel()


def model_of(steps, kept):
    def model(a, b):
        values = run(steps, a, b)
        return [a + 1, *(values[n] for n in kept), *values[-1:]]

    return model


def assert_agrees(compiled, model, shapes, dtypes):
    ours, theirs = inputs_of(shapes, dtypes, 1), inputs_of(shapes, dtypes, 1)
    assert_same([compiled(*ours), ours], [model(*theirs), theirs], 0)


@settings(max_examples=1500 if LONG else 40)
@given(programs())
def test_an_engine(program):
    steps, shapes, dtypes, kept = program
    model = model_of(steps, kept)
    engine = tg.compile(model, tuple(inputs_of(shapes, dtypes, 0)), strict=True)
    check_engine(engine)
    assert_agrees(engine, model, shapes, dtypes)


@pytest.mark.long
def test_a_dynamic_engine_is_right_or_refuses():
    outcomes = collections.Counter()

    @settings(max_examples=400 if LONG else 12)
    @given(programs(), st.lists(st.permutations([0, 1, 2, 4, 7, 20, 33]), min_size=4, max_size=4))
    def each_program(program, resizings):
        check_dynamic_engine(program, resizings, outcomes)

    each_program()
    # An engine that refused everything would be right too.
    assert outcomes["compiled"] > outcomes["not traced"] and outcomes["served another size"], outcomes


def check_dynamic_engine(program, resizings, outcomes):
    steps, shapes, dtypes, kept = program
    model, dims = model_of(steps, kept), [[Dim.AUTO] * len(shape) for shape in shapes]
    try:
        engine = tg.compile(model, tuple(inputs_of(shapes, dtypes, 0)), dynamic_shapes=dims)
    except tg.CaptureError:
        outcomes["not traced"] += 1
        return
    outcomes["compiled"] += 1
    assert_agrees(engine, model, shapes, dtypes)
    for sizes in resizings:
        new = dict(zip([2, 3, 5, 17, 35], sizes, strict=False))
        resized = [[new.get(size, 1) for size in shape] for shape in shapes]
        try:
            model(*inputs_of(resized, dtypes, 1))
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            # Eager may fail in a step that nothing uses, and that tracing dropped. The engine must only survive.
            with contextlib.suppress(tg.TensorglassError, RuntimeError):
                engine(*inputs_of(resized, dtypes, 1))
            continue
        with contextlib.suppress(tg.InputError):
            assert_agrees(engine, model, resized, dtypes)
            outcomes["served another size"] += 1
