"""No request, interrupt or fork leaves a language model unusable, or changes another request's answer."""

import signal

import numpy as np
import pytest
import torch
from support.helpers import run_python
from support.language_models import greedy, prompts_of

import tensorglass as tg


def before_each_iteration(monkeypatch, action):
    """Call `action` with the batch's tokens, before the engine gets them."""
    call = tg.Engine.__call__

    def watched(engine, tokens, *others):
        action(tokens)
        return call(engine, tokens, *others)

    monkeypatch.setattr(tg.Engine, "__call__", watched)


def test_the_batch_shrinks_to_fit_memory_limit(llama):
    prompts = prompts_of(200, *[3] * 60)
    tight = llama[1](memory_limit=50_000, threads=1)
    with tight.record() as recording:
        assert tight.generate(prompts, 2) == llama[1]().generate(prompts, 2)
    assert 1 < max(len(x["tokens"]) for x in recording) < 100
    assert len(recording) == tight.usage.iterations  # None was tried in vain.
    assert np.array_equal(tight.logits(prompts[0]), llama[1]().logits(prompts[0]))


def test_a_limit_too_low_for_one_token_fails_each_request_and_leaves_none_queued(llama):
    llm = llama[1](memory_limit=100)
    requests = [llm.submit(prompt) for prompt in prompts_of(3, 40)]
    for request in requests:
        with pytest.raises(tg.OutOfMemory, match="memory_limit is 100"):
            request.result()
    assert [x.finish_reason for x in requests] == ["error"] * 2 and not llm.step()


def test_a_prompt_is_read_in_smaller_chunks_when_the_system_refuses_memory(llama, monkeypatch):
    def refuse_large(tokens):
        if len(tokens) > 20:
            raise MemoryError

    before_each_iteration(monkeypatch, refuse_large)
    prompts = prompts_of(100, 15, 15)
    assert llama[1]().generate(prompts, 3) == [greedy(llama[0], prompt, 3) for prompt in prompts]


def test_an_unexpected_error_fails_only_the_request_that_caused_it(llama, monkeypatch):
    computed = []

    def refuse_token(tokens):
        if 299 in tokens:
            raise LookupError("no such luck")
        computed.extend(tokens)

    before_each_iteration(monkeypatch, refuse_token)
    llm = llama[1]()
    early = llm.submit([5] * 200, 6)
    llm.step()
    # The second would share two pages that the first never comes to fill.
    bad, late = llm.submit([7] * 32 + [299], 6), llm.submit([7] * 40, 6)
    assert [early.result(), late.result()] == [greedy(llama[0], x, 6) for x in ([5] * 200, [7] * 40)]
    with pytest.raises(LookupError, match="no such luck"):
        bad.result()
    assert computed.count(5) < 250  # The pages from before the error were kept.
    assert llm.usage.pages_held == 0 and not llm.step()


def test_an_error_in_sampling_fails_only_its_own_request(llama, monkeypatch):
    def broken(*arguments, **keywords):
        raise ArithmeticError("no such luck")

    llm = llama[1]()
    bad, good = llm.submit([1], 3, top_p=0.5), llm.submit([1], 3)
    monkeypatch.setattr("tensorglass.tasks.generation.sampling._draw_from_nucleus", broken)
    assert good.result() == greedy(llama[0], [1], 3)
    with pytest.raises(ArithmeticError, match="no such luck"):
        bad.result()


def test_what_a_signal_handler_raises_reaches_the_caller_and_fails_no_request(llama, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    llm = llama[1]()
    request = llm.submit([1, 2], 3)
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            before_each_iteration(patch, lambda tokens: signal.raise_signal(signal.SIGUSR1))
            llm.step()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert request.result() == greedy(llama[0], [1, 2], 3)


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.long)])
def test_ctrl_c_at_any_moment_changes_no_answer(llama, stride):
    """Python runs signal handlers as a function starts, and after a built-in one returns."""
    run_python(f"""
        import faulthandler, itertools, sys, threading
        import tensorglass as tg

        llm = tg.load({str(llama[2])!r}, threads=1)
        settings = dict(max_new_tokens=2, temperature=2, seed=3, stop="never")
        expected = llm.generate("seventeen letters", **settings)
        for moment in itertools.count(0, {stride}):
            faulthandler.dump_traceback_later(20, exit=True)
            events = itertools.count()

            def interrupt(frame, event, _):
                if event in ("call", "c_return") and next(events) == moment:
                    raise KeyboardInterrupt

            request = llm.submit("seventeen letters", **settings)
            try:
                sys.setprofile(interrupt)
                llm.generate([1], 1)
                request.result()
            except KeyboardInterrupt:
                pass
            sys.setprofile(None)
            other = threading.Thread(target=request.result)
            other.start()
            other.join()
            assert request.result() == "".join(request) == expected and len(request.tokens) == 2, moment
            while llm.step():
                pass
            assert llm.usage.pages_held == 0, moment
            if next(events) <= moment:
                break
        assert moment > 300
    """)


def test_a_child_forked_during_an_iteration_runs_only_the_requests_that_it_wants(llama):
    run_python(f"""
        import os, signal, threading
        import tensorglass as tg

        llm = tg.load({str(llama[2])!r}, threads=2)
        expected = llm.generate([[1, 2], [3] * 40], 4)
        call, inside, forked, theirs = tg.Engine.__call__, threading.Event(), threading.Event(), []

        def paused(*arguments):
            tg.Engine.__call__ = call
            inside.set()
            forked.wait()
            return call(*arguments)

        def serve():
            theirs.append(llm.submit([3] * 40, 4))
            theirs[0].result()

        tg.Engine.__call__ = paused
        ours = llm.submit([1, 2], 4)
        thread = threading.Thread(target=serve)
        thread.start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(10)
            while llm.step():
                pass
            ran_only_ours = (ours.tokens, theirs[0].tokens) == (expected[0], [])
            os._exit(not (ran_only_ours and theirs[0].result() == expected[1]))
        forked.set()
        thread.join()
        assert os.waitpid(child, 0)[1] == 0 and [ours.result(), theirs[0].result()] == expected
    """)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": np.int8(127)},
        {"stop_tokens": np.arange(0, 300, 9)},
        {"stop_tokens": torch.arange(0, 300, 9)},
        {"stop": np.array(["a", "b"])},
        {"top_k": np.uint8(200), "temperature": np.float16(2), "top_p": np.float32(0.5), "seed": np.uint8(1)},
    ],
    ids=range(5),
)
def test_settings_from_numpy_mean_what_pythons_do(llama, settings):
    llm = llama[1]()
    assert llm.generate([1], **settings) == llm.generate([1], **{name: x.tolist() for name, x in settings.items()})
