"""A signal that arrives once a call has begun to write to its state or inputs waits until all of them are written."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import tensorglass as tg
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.pytorch.host import TorchHost
from tensorglass.runtime.tensors import NumpyTensors

ONES = torch.ones(4)


class Accumulators(nn.Module):
    """The second buffer follows from the first, so a step, which may be a fallback, lies between the two writes."""

    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))
        self.total_of_totals = nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.total += x.abs()
        self.total_of_totals += self.total.cumsum(0).relu()
        return self.total + 0, self.total_of_totals + 0


@pytest.fixture(autouse=True)
def handlers():
    """A shell's background jobs ignore Ctrl-C, and servers exit on SIGTERM."""
    ours = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit()}
    old = {number: signal.signal(number, handler) for number, handler in ours.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in old.items()} == ours


def signal_after(patch, owner, method, nth, number=signal.SIGINT):
    """Raise a signal when a method returns for the `nth` time. Gives the list of its calls."""
    original = getattr(owner, method)
    calls = []

    def signalling(*arguments):
        result = original(*arguments)
        calls.append(method)
        if len(calls) == nth:
            signal.raise_signal(number)
        return result

    patch.setattr(owner, method, signalling)
    return calls


def assert_whole_calls_only(engine):
    total, total_of_totals = engine(ONES)
    calls = int(total[0])
    assert total_of_totals.tolist() == [position * sum(range(calls + 1)) for position in (1, 2, 3, 4)]


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_in_a_fallback_waits_for_the_state(number, raised):
    engine = tg.compile(Accumulators(), (ONES,), deny=["aten.relu"])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(raised):
        signal_after(patch, TorchHost, "call", 1, number)
        engine(ONES)
    assert_whole_calls_only(engine)


@pytest.mark.parametrize("watcher", ["record", "check_finite"])
def test_ctrl_c_after_any_step_of_a_watched_call_leaves_the_state_whole(watcher):
    engine = tg.compile(Accumulators(), (ONES,), check_finite=watcher == "check_finite")
    for step in range(len(engine.report.kernels)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            signal_after(patch, NativeExecutable, "run", step + 1)
            if watcher == "record":
                with engine.record("*"):
                    engine(ONES)
            else:
                engine(ONES)
        assert_whole_calls_only(engine)


def test_ctrl_c_before_the_first_write_ends_the_call_at_once_and_is_recorded():
    engine = tg.compile(Accumulators(), (ONES,), deny=["aten.abs", "aten.relu"])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt), engine.record() as recording:
        signal_after(patch, TorchHost, "call", 1)
        engine(ONES)
    assert engine(ONES)[0].tolist() == [1] * 4
    assert [iteration.error.partition(":")[0] for iteration in recording] == ["KeyboardInterrupt"]


@pytest.mark.parametrize(("owner", "method"), [(NativeExecutable, "run"), (NumpyTensors, "write_back")])
def test_ctrl_c_waits_until_strided_inputs_are_written_back(owner, method, monkeypatch):
    def increment(x, y, z):
        return x.add_(1) + y.add_(1) + z.add_(1)

    engine = tg.compile(increment, tuple(torch.zeros(4) for _ in range(3)))
    arguments = [np.zeros(4, np.float32), np.zeros(8, np.float32)[::2], np.zeros(8, np.float32)[::2]]
    signal_after(monkeypatch, owner, method, 1)
    with pytest.raises(KeyboardInterrupt):
        engine(*arguments)
    assert np.array(arguments).tolist() == [[1] * 4] * 3


def test_another_thread_than_the_main_one_can_update_state_around_a_fallback():
    engine = tg.compile(Accumulators(), (ONES,), deny=["aten.relu"])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine, ONES).result()
    assert engine(ONES)[1].tolist() == [3, 6, 9, 12]
