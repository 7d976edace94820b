"""The call whose error ends a ring dump's block is on disk afterwards, whatever other calls do."""

import errno
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorglass as tg
from tensorglass.debug.folders import DumpWriter
from tensorglass.debug.recording import Recorder

GOOD = torch.tensor([0, 1])
BAD = torch.tensor([0, 50])


@pytest.fixture(scope="module")
def lookup():
    table = torch.randn(5)
    return tg.compile(lambda x: table[x], (GOOD,))


def dumped(folder):
    """List each dumped call's number, and whether it failed."""
    return [(iteration.number, bool(iteration.error)) for iteration in tg.load_dumps(folder)]


@pytest.mark.parametrize("fails_on_a_worker", [False, True])
def test_calls_that_end_while_the_error_unwinds_do_not_evict_it(lookup, tmp_path, fails_on_a_worker):
    with ThreadPoolExecutor(1) as pool, pytest.raises(tg.IndexOutOfRange), lookup.dump(tmp_path, max_iterations=2):
        try:
            pool.submit(lookup, BAD).result() if fails_on_a_worker else lookup(BAD)
        finally:
            list(pool.map(lookup, [GOOD] * 3))
    assert dumped(tmp_path) == [(0, True), (3, False)]
    assert tg.load_dumps(tmp_path)[0]["x"].tolist() == BAD.tolist()


def test_another_threads_failure_does_not_take_its_place(lookup, tmp_path):
    with ThreadPoolExecutor(1) as pool, pytest.raises(tg.IndexOutOfRange), lookup.dump(tmp_path, max_iterations=1):
        try:
            lookup(BAD)
        finally:
            assert pool.submit(lookup, BAD).exception()
    assert dumped(tmp_path) == [(0, True)]


def test_a_call_that_ends_during_the_writing_evicts_nothing(lookup, tmp_path, monkeypatch):
    end = Recorder.end
    write = DumpWriter.write
    held_back = []

    def write_and_end_the_other_call(*arguments):
        path = write(*arguments)
        while held_back:
            end(*held_back.pop())
        return path

    monkeypatch.setattr(DumpWriter, "write", write_and_end_the_other_call)
    with pytest.raises(tg.IndexOutOfRange), lookup.dump(tmp_path, max_iterations=2):
        with monkeypatch.context() as patch:
            patch.setattr(Recorder, "end", lambda *arguments: held_back.append(arguments))
            lookup(GOOD)
        lookup(GOOD)
        lookup(BAD)
    assert dumped(tmp_path) == [(1, False), (2, True)]


def test_a_disk_with_room_for_one_call_gets_the_failing_one(lookup, tmp_path, monkeypatch):
    write_files = DumpWriter._write_files

    def write_if_empty(*arguments):
        if list(tmp_path.glob("*/*/iteration_*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_files(*arguments)

    monkeypatch.setattr(DumpWriter, "_write_files", write_if_empty)
    with pytest.raises(tg.FileError, match="No space"), lookup.dump(tmp_path, max_iterations=3):
        for x in GOOD, GOOD, BAD:
            lookup(x)
    assert dumped(tmp_path) == [(2, True)]


def test_a_failure_that_the_block_survives_leaves_the_ring_like_any_call(lookup, tmp_path):
    with lookup.dump(tmp_path, max_iterations=2):
        with pytest.raises(tg.IndexOutOfRange):
            lookup(BAD)
        lookup(GOOD)
        lookup(GOOD)
    assert dumped(tmp_path) == [(1, False), (2, False)]
