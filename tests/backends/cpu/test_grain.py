"""The grain of parallel work follows the thread count of the launch, and changes no bit of a result."""

import itertools

import pytest
import torch
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.ir.sizes import Symbol, ceil_divide, evaluate
from tensorglass.program.program import THREADS


@pytest.mark.parametrize(("largest", "smallest", "multiple"), [(144, 24, 8), (5, 1, 1), (7, 30, 6)])
def test_a_split_has_no_empty_or_oversized_part(largest, smallest, multiple):
    n, m = Symbol("n"), Symbol("m")
    limits = {"largest": largest, "smallest": smallest, "multiple": multiple}
    dynamic = split(n.expr, other_tasks=m.expr, **limits)
    for extent, other_tasks in itertools.product([0, 1, 7, 49, 128, 4097], [0, 1, 11, 500]):
        static = split(extent, other_tasks=other_tasks, **limits)
        units = ceil_divide(extent, multiple)
        for threads in 1, 2, 13, 64, 512:
            parts = evaluate(static.parts, {THREADS: threads})
            assert parts == evaluate(dynamic.parts, {THREADS: threads, n: extent, m: other_tasks})
            assert parts <= units
            assert parts * static.largest >= extent
            assert static.largest <= dynamic.largest < largest + multiple


def test_a_split_gives_each_thread_a_whole_number_of_tasks():
    rows = split(128, largest=144, smallest=24, multiple=8, other_tasks=16)
    assert [16 * evaluate(rows.parts, {THREADS: threads}) for threads in (2, 16, 64)] == [32, 64, 64]


def _most_tasks(engine, threads):
    steps = engine._core.specializations.runner.program.steps
    return max(steps, key=lambda step: step.flops).tasks_on(threads)


def test_a_saved_engine_cuts_finer_on_more_threads_and_keeps_its_bits(tmp_path):
    model, x = nn.Linear(400, 200).eval(), torch.randn(131, 400)
    tg.compile(model, (x,), threads=1).save(tmp_path / "a.tg")
    engine = tg.load(tmp_path / "a.tg")
    results = []
    for threads in 1, 3, 64:
        engine.threads = threads
        results.append(engine(x))
    torch.testing.assert_close(results[0], model(x))
    assert all(torch.equal(result, results[0]) for result in results)
    assert _most_tasks(engine, 2) <= 32 < 56 <= _most_tasks(engine, 64)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_dynamic_shapes_keep_their_bits_at_any_grain(precision):
    layers = (
        nn.Conv1d(40, 64, 3),
        nn.Conv1d(64, 96, 1),
        Transposed(),
        nn.TransformerEncoderLayer(96, 2, 64, batch_first=True),
    )
    model = nn.Sequential(*layers).eval()
    sizes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    engine = tg.compile(model, (torch.randn(24, 40, 200),), dynamic_shapes=sizes, precision=precision, threads=1)
    for batch, length in (2, 5), (3, 61), (2, 333):
        x = torch.randn(batch, 40, length)
        engine.threads = 1
        want = engine(x)
        if precision == "float32":
            torch.testing.assert_close(want, model(x), atol=1e-4, rtol=1e-4)
        for threads in 2, 7, 64:
            engine.threads = threads
            assert torch.equal(engine(x), want)


class Transposed(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


@pytest.mark.parametrize("channels", [192, pytest.param(200, marks=pytest.mark.long)])
def test_winograd_transforms_keep_their_bits_when_their_channels_are_cut(channels):
    model = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU()).eval()
    x = torch.randn(1, channels, 14, 15)
    engine = tg.compile(model, (x,), threads=1)
    steps = engine._core.specializations.runner.program.steps
    assert [step.tasks_on(64) for step in steps if step.symbol.startswith("winograd")] == [64, 64]
    want = engine(x)
    torch.testing.assert_close(want, model(x), atol=1e-4, rtol=1e-4)
    for engine.threads in 33, 64:
        assert torch.equal(engine(x), want)


def test_a_copy_of_tens_of_microseconds_is_shared():
    engine = tg.compile(lambda x: x[::2].clone(), (torch.ones(1568, 256),), threads=4)
    (step,) = engine._core.specializations.runner.program.steps
    assert step.workers(int, 4) == 4
