"""The request loop and its driver, with a task that only counts."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tensorglass.errors import QueueFull
from tensorglass.tasks.driver import Driver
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


def drivers():
    return [thread for thread in threading.enumerate() if thread.name == "tensorglass-driver"]


def run(coroutine):
    """Run a coroutine, and check that the driver's thread then ends by itself."""
    asyncio.run(asyncio.wait_for(coroutine, PATIENCE))
    for thread in drivers():
        thread.join(PATIENCE)
    assert not drivers()


@pytest.mark.parametrize(("raised", "kept"), [(ZeroDivisionError, ZeroDivisionError), (SystemExit, RuntimeError)])
def test_a_driver_outlives_errors(raised, kept):
    counter = Counter()
    loop = RequestLoop(counter)
    driver = Driver(loop)
    unlucky, late = Countdown("unlucky", 3), Countdown("late", 500)

    def fail():
        raise raised

    async def main():
        for request, before_iteration in (unlucky, fail), (late, lambda: None):
            counter.before_iteration = before_iteration
            loop.submit(request)
            await driver.wait(request)

    run(main())
    assert isinstance(unlucky.error, kept) and late.finish_reason == "length" and not loop.unfinished_count


def test_the_event_loop_submits_and_cancels_during_an_iteration():
    counter, inside, resume = Counter(), threading.Event(), threading.Event()
    counter.before_iteration = lambda: (inside.set(), resume.wait(PATIENCE))
    loop = RequestLoop(counter)
    driver = Driver(loop)
    endless, short = Countdown("endless", -1), Countdown("short", 2)

    async def main():
        loop.submit(endless)
        task = asyncio.create_task(driver.wait(endless))
        assert await asyncio.to_thread(inside.wait, PATIENCE)
        task.cancel()
        await asyncio.wait([task])
        loop.submit(short)
        assert endless.finish_reason == "cancelled" and endless.left == -1
        resume.set()
        await driver.wait(short)

    run(main())
    assert short.finish_reason == "length" and endless not in counter.requests


def test_several_event_loops_share_a_driver_whose_thread_comes_and_goes():
    loop = RequestLoop(Counter())
    driver = Driver(loop)

    async def ask():
        for _ in range(50):
            request = Countdown(loop.new_id(), 3)
            loop.submit(request)
            await driver.wait(request, lambda request=request: request.left < 3)
            assert request.left < 3
            await driver.wait(request)
            assert request.left == 0

    async def main():
        await asyncio.gather(*(asyncio.to_thread(asyncio.run, ask()) for _ in range(3)))

    run(main())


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
