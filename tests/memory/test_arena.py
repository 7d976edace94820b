"""What an engine's memory holds, and the caller's say in it."""

import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.helpers import assert_same
from support.plan_checker import check_engine
from torch import nn
from torch.export import Dim

import tensorglass as tg
from tensorglass.program.abi import CallField

SIZES = ({0: Dim("batch", max=64), 1: Dim("length", max=4096)},)


@pytest.fixture(scope="module")
def layer():
    return nn.TransformerEncoderLayer(48, 4, 200, batch_first=True).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def engine(layer):
    return tg.compile(layer, (torch.randn(2, 70, 48),), dynamic_shapes=SIZES, strict=True, threads=3)


@pytest.mark.parametrize("shape", [(1, 1, 48), (2, 70, 48), (9, 300, 48), (64, 3, 48)])
def test_the_figure_is_what_a_call_takes(engine, shape):
    engine.release()
    engine(torch.randn(shape))
    (frame,) = engine._core.specializations.runner.executable.idle_frames
    assert frame.blocks[CallField.ARENA].size == engine.arena_bytes(shape) == engine.memory_map(shape).size
    assert check_engine(engine, shape) == engine.memory_map(shape).lower_bound


def test_release_gives_the_arena_back(engine):
    engine(torch.randn(2, 70, 48))
    frames = engine._core.specializations.runner.executable.idle_frames
    arena = weakref.ref(frames[0].blocks[CallField.ARENA].bytes.base)
    engine.release()
    assert arena() is None


def test_scratch_space_is_in_the_map_under_its_kernels_path(engine):
    names = [entry.key for entry in engine.memory_map()]
    assert ("self_attn:aten.scaled_dot_product_attention", "scores") in names
    assert any(key[1:] == ("product", "sums") for key in names)


def test_a_call_in_the_callers_memory_allocates_nothing_and_stays_inside(engine, layer, monkeypatch):
    x, out = np.random.rand(9, 300, 48).astype("float32"), np.empty((9, 300, 48), "float32")
    size, other = engine.arena_bytes(x), tg.compile(lambda x: (x @ x.mT).sum(0), (x[:, :9].copy(),))
    want, memory = engine(x), np.full(size + 48, 7, np.uint8)
    monkeypatch.delattr("tensorglass.runtime.native.frame.Pages")
    tracemalloc.start()
    for _ in range(2):
        assert engine.run((x,), arena=memory[24:-24], out=out) is out
        other.run((np.ascontiguousarray(x[:, :9]),), arena=memory[24:-24])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 8 and np.array_equal(out, want)
    assert (memory[:24] == 7).all() and (memory[-24:] == 7).all() and not (memory == 7).all()


def test_outputs_by_structure_or_flat_with_any_strides():
    def model(x):
        return {"a": (x + 1).T, "b": [x.sum(), x.digamma()]}

    x = torch.rand(3, 5)
    engine = tg.compile(model, (x,))
    for a in (torch.empty(3, 5).T, torch.empty(5, 3), torch.empty(5, 6)[:, ::2]):
        for out in (
            {"a": a.zero_(), "b": [torch.empty(()), torch.empty(3, 5)]},
            [a, torch.empty(()), torch.empty(3, 5)],
        ):
            assert_same(result := engine.run((x,), out=out), model(x))
            assert result["a"] is a


def test_wrong_memory_is_refused_before_anything_is_written(engine):
    x = torch.randn(2, 70, 48)
    size, before, big = engine.arena_bytes(), x.clone(), torch.zeros(1 << 18)
    for lent, message in (
        ({"arena": bytearray(size - 1)}, f"{size:,} bytes"),
        ({"arena": bytes(size)}, "read-only"),
        ({"arena": big[::2]}, "not contiguous"),
        ({"arena": size}, "not its size"),
        ({"arena": big, "out": big[: x.numel()].view_as(x)}, "overwrite the arena, since 'out'"),
        ({"out": x}, "overwrite 'src', since 'out'"),
        ({"out": x[0].clone()}, r"shape \[2, 70, 48\]"),
        ({"out": x.double()}, "float32"),
        ({"out": torch.zeros(48).expand_as(x)}, "share memory"),
    ):
        with pytest.raises(tg.InputError, match=f"(?i){message}"):
            engine.run((x,), **lent)
    assert torch.equal(x, before) and not big.any()
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    with pytest.raises(tg.InputError, match="read-only"):
        engine.run((x.numpy(),), out=frozen)


def test_one_arena_is_never_used_by_two_calls_at_once(engine, monkeypatch):
    x, arena = torch.randn(2, 70, 48), bytearray(engine.arena_bytes())
    with monkeypatch.context() as patch, pytest.raises(tg.InputError, match="Another call"):
        patch.setattr(
            engine._core.specializations.runner.executable.pool, "run", lambda _: engine.run((x,), arena=arena)
        )
        engine.run((x,), arena=arena)
    assert torch.equal(engine.run((x,), arena=arena), engine(x))


def test_eight_threads_get_the_same_bits_as_one(engine):
    inputs = [torch.randn(1 + n % 3, 20 + 17 * n, 48) for n in range(8)]
    wanted = [engine(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda x, want: all(torch.equal(engine(x), want) for _ in range(25)), inputs, wanted))


def test_a_shape_past_the_limit_is_refused_with_the_largest_buffers(engine, layer, monkeypatch):
    x, limit = torch.randn(2, 70, 48), engine.arena_bytes()
    limited = tg.compile(layer, (x,), dynamic_shapes=SIZES, threads=3, memory_limit=limit)
    assert torch.equal(limited(x), engine(x))
    monkeypatch.delattr("tensorglass.runtime.native.frame.Pages")
    huge = torch.zeros(1).expand(64, 4096, 48)
    with pytest.raises(
        MemoryError, match=rf"(?s){engine.arena_bytes(huge):,} bytes.*is {limit:,}.* for linear1:aten.linear"
    ):
        limited(huge)
    with pytest.raises(tg.OutOfMemory):
        tg.compile(layer, (x,), memory_limit=1000)


def test_with_fallbacks_the_figure_is_incomplete_and_there_can_be_no_limit(engine):
    partial = tg.compile(torch.digamma, (torch.rand(3),))
    assert engine.arena_bytes().complete and not partial.arena_bytes().complete
    assert "incomplete" in repr(partial.arena_bytes()) and "incomplete" in str(partial.report)
    with pytest.raises(tg.OptionError, match=r"(?s)memory_limit.*aten.digamma"):
        tg.compile(torch.digamma, (torch.rand(3),), memory_limit=1 << 30)


def test_outputs_that_interleave_are_swapped_or_are_sizes():
    engine = tg.compile(lambda x: (x + 1, x * 2, x.shape[0]), (torch.ones(4, 8),), dynamic_shapes=({0: Dim.AUTO},))
    x, both = np.random.rand(3, 8).astype("float32"), np.zeros((3, 16), "float32")
    for out in ((both[:, :8], both[:, 8:], None), (*np.zeros((2, 3, 8), ">f4"), None)):
        assert engine.run((x,), out=out)[2] == 3
        assert np.array_equal(out[:2], [x + 1, x * 2])
