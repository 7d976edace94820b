import gc
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.helpers import assert_same, run_python
from torch import nn

import tensorglass as tg
from tensorglass.program.abi import CallField
from tensorglass.program.program import BranchStep
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.pytorch import tensors

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets the affinity")


@pytest.fixture(scope="module")
def encoder():
    model, x = nn.TransformerEncoderLayer(96, 4, 384, batch_first=True).eval(), torch.randn(3, 100, 96)
    return tg.compile(model, (x,), strict=True, threads=2), x


def test_a_call_is_one_native_call_on_the_callers_own_memory(encoder, monkeypatch):
    engine, x = encoder
    executable, records = engine._core.specializations.runner.executable, []
    run = executable.pool.run
    monkeypatch.setattr(executable.pool, "run", lambda record: records.append(record) or run(record))
    out = engine(x)
    assert len(records) == 1
    assert executable.idle_frames[-1].words[CallField.TENSORS : CallField.TENSORS + 2] == [x.data_ptr(), out.data_ptr()]


def test_any_thread_count_gives_the_same_bits(encoder):
    engine, x = encoder
    expected = engine(x)
    for engine.threads in (1, 3, 8, 64, 2):
        assert torch.equal(engine(x), expected)


def test_concurrent_callers_each_get_their_own_answer(encoder):
    engine, x = encoder
    inputs = [x + n for n in range(6)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        results = list(pool.map(lambda x: [engine(x) for _ in range(15)], inputs))
    for x, outputs in zip(inputs, results, strict=True):
        assert all(torch.equal(output, engine(x)) for output in outputs)


def frame_for(executable, *tensors):
    return executable.begin(executable.layout({}, 1), 0, 0, [x.data_ptr() for x in tensors])


@pytest.fixture(scope="module")
def two_steps():
    return tg.compile(
        lambda flag, x: (x + 1, x * 2), (torch.tensor(True), torch.ones(3))
    )._core.specializations.runner.program


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_skips_steps(two_steps, flag):
    branch = BranchStep((two_steps.inputs[0],), expected=True, target=2, sources=())
    executable = NativeExecutable(replace(two_steps, steps=(branch, *two_steps.steps)))
    tensors = torch.tensor(flag), torch.full((3,), 5.0), torch.zeros(3), torch.zeros(3)
    executable.run(frame_for(executable, *tensors), 0, 3)
    assert [tensors[2][0], tensors[3][0]] == [6 if flag else 0, 10]


def test_the_gil_is_released_and_the_stop_word_ends_a_call(two_steps):
    """The program loops for ever, so only Python running in this thread can end it."""
    loop = BranchStep((two_steps.inputs[0],), expected=True, target=0, sources=())
    executable = NativeExecutable(replace(two_steps, steps=(*two_steps.steps, loop)))
    tensors = torch.tensor(False), torch.ones(3), torch.zeros(3), torch.zeros(3)
    frame = frame_for(executable, *tensors)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(executable.run, frame, 0, 3)
        while not tensors[2].any():
            time.sleep(0.001)
        frame.words[CallField.STOP] = 1
        assert call.result() < 3


@linux_only
def test_workers_sleep_when_idle_and_a_forked_child_starts_its_own():
    run_python("""
        import os, time, pathlib, numpy as np, torch, tensorglass as tg
        threads = lambda: set(pathlib.Path("/proc/self/task").iterdir())
        x = np.random.rand(256, 256).astype("float32")
        engine = tg.compile(lambda x: x @ x, (x,), threads=3)
        before = threads()
        expected = engine(x)
        workers = threads() - before
        assert len(workers) == 2
        deadline = time.time() + 60
        while any((w / "stat").read_text().rpartition(")")[2].split()[0] != "S" for w in workers):
            assert time.time() < deadline, "a worker never went to sleep"
            time.sleep(0.01)
        switches = [(w / "status").read_text().split("voluntary_ctxt_switches", 1)[1] for w in workers]
        time.sleep(0.2)
        assert switches == [(w / "status").read_text().split("voluntary_ctxt_switches", 1)[1] for w in workers]
        if (child := os.fork()) == 0:
            os._exit(int(not ((engine(x) == expected).all() and len(threads()) == 3)))
        assert os.waitpid(child, 0)[1] == 0 and (engine(x) == expected).all()
    """)


def test_an_engine_keeps_no_model_alive_and_frees_its_own_memory_at_once():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), torch.randn(8, 64)
    engine, expected, weight = tg.compile(model, (x,)), model(x), weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None
    assert_same(engine(x), expected)
    executable = engine._core.specializations.runner.executable
    held = [
        weakref.ref(part)
        for part in (
            engine._core.specializations.weight_block().base,
            *executable.idle_frames[0].blocks.values(),
            executable._library,
        )
    ]
    gc.disable()
    try:
        del engine, executable
        assert [part() for part in held] == [None] * 3
    finally:
        gc.enable()


def test_a_large_output_asks_for_huge_pages(monkeypatch):
    asked = []
    advise = tensors.prefer_huge_pages
    monkeypatch.setattr(tensors, "prefer_huge_pages", lambda *block: asked.append(block) or advise(*block))
    x = torch.ones(4)
    small, large = tg.compile(lambda x: (x + 1, x.repeat(1 << 21) + 1), (x,))(x)
    assert set(asked) == {(large.data_ptr(), 32 << 20)}
    assert small.min() == large.min() == large.max() == 2
