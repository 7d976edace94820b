"""Requests that asyncio's tasks await and iterate over."""

import asyncio
import sys
import threading

import pytest

import tensorglass as tg

# Only keeps a fault from hanging the tests.
PATIENCE = 60
PROMPTS = ["asa", "btb cuc", [5, 6, 7]]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_tasks_get_what_a_thread_does(llama):
    llm = llama[1]()

    async def pieces(prompt):
        return [piece async for piece in llm.submit(prompt, 12)]

    async def updates(prompt):
        return [part async for part in llm.submit(prompt, 12).updates()]

    async def main():
        awaited = await asyncio.gather(*(llm.submit(prompt, 12) for prompt in PROMPTS))
        return awaited, await asyncio.gather(*map(pieces, PROMPTS)), await updates(PROMPTS[0])

    awaited, streamed, parts = run(main())
    assert awaited == llm.generate(PROMPTS, 12)
    assert streamed == [list(llm.stream(prompt, 12)) for prompt in PROMPTS]
    assert "".join(part.text for part in parts) == awaited[0] and parts[-1].finish_reason == "length"
    assert sum(len(part.tokens) for part in parts) == 12


@pytest.mark.parametrize("where", ["await", "async for", "in the loop's body"])
def test_the_event_loop_runs_during_an_iteration_and_cancelling_the_task_cancels_the_request(llama, where):
    llm = llama[1](max_requests=1)
    inside, resume = threading.Event(), threading.Event()

    def pause(tokens, _):
        if len(tokens) == 4:
            inside.set()
            resume.wait(PATIENCE)

    async def consume(request):
        if where == "await":
            await request
        async for _ in request:
            if where == "in the loop's body":
                await asyncio.sleep(PATIENCE)

    async def main():
        request = llm.submit([5], logits_callback=pause)
        task = asyncio.create_task(consume(request))
        assert await asyncio.to_thread(inside.wait, PATIENCE)
        assert llm.queue == (1, 0)
        with pytest.raises(tg.QueueFull):
            llm.submit([6])
        task.cancel()
        await asyncio.wait([task])
        del task
        while not request.finish_reason:
            await asyncio.sleep(0)
        resume.set()
        assert request.finish_reason == "cancelled" and len(await request) == 3
        assert len(await llm.submit([6], 2)) == 2

    run(main())
    while llm.step():
        pass
    assert not llm.usage.pages_held and llm.queue == (0, 0)


def test_an_error_reaches_only_the_task_that_awaits_its_request(llama):
    llm = llama[1]()

    async def main():
        exiting = llm.submit([5], logits_callback=lambda *_: sys.exit())
        results = await asyncio.gather(exiting, llm.submit([6], 4), return_exceptions=True)
        with pytest.raises(ZeroDivisionError):
            async for part in llm.submit([5], logits_callback=lambda *_: 1 / 0).updates():
                assert part.finish_reason is None
        return results

    error, tokens = run(main())
    assert "SystemExit" in str(error) and tokens == llm.generate([6], 4)


def test_an_interval_joins_all_tokens_but_the_first(llama):
    llm = llama[1]()
    prompt = PROMPTS[2]
    whole = llm.generate(prompt, 12)
    assert [part.tokens for part in llm.submit(prompt, 12).updates(interval=1e12)] == [whole[:1], whole[1:]]

    async def parts():
        return [part.tokens async for part in llm.submit(prompt, 12).updates(interval=1e12)]

    awaited = run(parts())
    assert len(awaited) <= 2 and [token for part in awaited for token in part] == whole
    with pytest.raises(tg.OptionError, match="interval"):
        llm.submit(prompt, 0).updates(-1)
