"""The request loop and its driver thread, with a task that only counts."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tensorglass.errors import QueueFull
from tensorglass.tasks.driver_thread import DriverThread
from tensorglass.tasks.loop import RequestLoop, RequestState

# Only keeps a fault from hanging the tests.
PATIENCE = 60


@dataclass(eq=False)
class Countdown(RequestState):
    left: int


class Counter:
    def __init__(self):
        self.requests = []
        self.before_iteration = lambda: None

    def add(self, request):
        self.requests.append(request)

    def run_iteration(self):
        self.release_finished()
        if self.requests:
            self.before_iteration()
        for request in self.requests:
            request.left -= 1
            if not request.left:
                request.finish("length")
        return list(self.requests)

    def release_finished(self):
        self.requests = [request for request in self.requests if not request.finish_reason]

    def reset(self):
        self.requests = []


def reporting_its_end(ended, name, left):
    request = Countdown(name, left)
    request.listener = lambda: request.finish_reason and ended.put(request)
    return request


def test_a_full_queue_refuses_whole_calls_and_has_room_again_as_requests_end():
    loop = RequestLoop(Counter(), max_requests=2)
    first, second, third, fourth = (Countdown(n, left) for n, left in enumerate([1, 9, 9, 9]))
    loop.submit(first)
    with pytest.raises(QueueFull, match="1 of at most 2"):
        loop.submit(second, third)
    loop.submit(second)
    loop.cancel(second)
    loop.submit(third)
    loop.wait(first)
    loop.submit(fourth)
    assert (second.left, third.left) == (9, 8)


def test_a_driver_serves_requests_that_nobody_waits_for_and_outlives_errors():
    counter, ended = Counter(), queue.SimpleQueue()
    loop = RequestLoop(counter)
    driver = DriverThread(loop)
    counter.before_iteration = lambda: 1 / 0
    loop.submit(reporting_its_end(ended, "unlucky", 3))
    assert isinstance(ended.get(timeout=PATIENCE).error, ZeroDivisionError)
    counter.before_iteration = lambda: None
    deaf, late = Countdown("deaf", 3, listener=lambda: [][0]), reporting_its_end(ended, "late", 500)
    loop.submit(deaf, late)
    driver.close()
    assert isinstance(deaf.error, IndexError) and late.finish_reason == "length" and ended.get_nowait() is late


def test_submitting_and_cancelling_do_not_wait_for_an_iteration():
    counter, inside, resume = Counter(), threading.Event(), threading.Event()
    counter.before_iteration = lambda: (inside.set(), resume.wait(PATIENCE))
    loop, ended = RequestLoop(counter), queue.SimpleQueue()
    endless, short = reporting_its_end(ended, "endless", -1), Countdown("short", 2)
    driver = DriverThread(loop)
    loop.submit(endless)
    assert inside.wait(PATIENCE)
    loop.cancel(endless)
    loop.submit(short)
    assert ended.get_nowait().finish_reason == "cancelled" and endless.left == -1
    resume.set()
    driver.close()
    assert short.finish_reason == "length" and not counter.requests


def test_a_thread_gets_its_answer_while_another_runs_iteration_after_iteration():
    loop, endless = RequestLoop(Counter()), Countdown("endless", -1)
    loop.submit(endless)

    def ask(_):
        request = Countdown(loop.new_id(), 3)
        loop.submit(request)
        loop.wait(request)
        return request.left

    with ThreadPoolExecutor(5) as pool:
        pool.submit(loop.wait, endless)
        try:
            assert list(pool.map(ask, range(40), timeout=PATIENCE)) == [0] * 40
        finally:
            loop.cancel(endless)


def test_waiting_inside_an_iteration_is_an_error_and_no_deadlock():
    counter = Counter()
    loop = RequestLoop(counter)
    counter.before_iteration = loop.step
    loop.submit(Countdown(0, 1))
    with pytest.raises(RuntimeError, match="inside one of"):
        loop.step()
    assert not loop.step()
