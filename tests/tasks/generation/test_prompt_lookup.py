"""Speculation changes how many iterations an answer takes, and none of its tokens."""

import numpy as np
import pytest
from support.language_models import VOCABULARY, prompts_of

import tensorglass as tg
from tensorglass.tasks.generation import scheduler
from tensorglass.tasks.generation.prompt_lookup import guess


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1], []),
        ([1, 2, 9, 1, 2], []),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 0, 1, 2, 3, 5, 1, 2, 3], [5, 1, 2]),
        ([7, 1, 2, 3, 4, 0, 1, 2, 3, 5, 7, 1, 2, 3], [4, 0, 1, 2]),
        ([*range(20), *range(9)], [*range(9, 16)]),
        ([5] * 4, [5]),
    ],
)
def test_the_longest_and_then_the_latest_repeat_is_continued(tokens, guesses):
    assert guess(tokens) == guesses


def guess_from(monkeypatch, texts, wrong_share):
    """Make the guesses come from `texts`, the true answers, with a share of them wrong."""
    draw = np.random.default_rng(0)

    def guesses(tokens):
        text = next(x for x in texts if x[: len(tokens)] == tokens)
        return [(x + int(draw.random() < wrong_share)) % VOCABULARY for x in text[len(tokens) :][:7]]

    monkeypatch.setattr(scheduler, "guess", guesses)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("pages", [100, 6])
def test_the_tokens_are_those_without_speculation(llama, monkeypatch, sampling, pages):
    _, load, _ = llama
    prompts = prompts_of(1, 16, 30)
    settings = {"max_new_tokens": 50, "stop_tokens": [], **sampling}
    plain = load()
    expected = plain.generate(prompts, **settings)
    guess_from(monkeypatch, [x + y for x, y in zip(prompts, expected, strict=True)], wrong_share=0.2)
    llm = load(cache_bytes=pages * plain.usage.page_bytes)
    assert llm.generate(prompts, speculate=True, **settings) == expected
    assert llm.usage.pages_held == 0 and (llm.usage.preemptions > 0) == (pages == 6)
    before = llm.usage.iterations
    assert llm.generate(prompts[1], speculate=True, **settings) == expected[1]
    assert llm.usage.iterations - before < 25


def test_an_answer_ends_among_right_guesses_and_its_pages_are_shared(llama, monkeypatch):
    _, load, _ = llama
    (prompt,) = prompts_of(5)
    answer = load().generate(prompt, 60, temperature=2.0, seed=0, stop_tokens=[])
    guess_from(monkeypatch, [prompt + answer], wrong_share=0)
    llm = load()
    settings = {"temperature": 2.0, "seed": 0, "speculate": True}
    assert llm.generate(prompt, 60, stop_tokens=answer[3:4], **settings) == answer[: answer.index(answer[3]) + 1]
    assert llm.generate(prompt, 58, stop_tokens=[], **settings) == answer[:58]
    assert llm.generate(prompt + answer[:50], 9) == load().generate(prompt + answer[:50], 9)
    assert llm.usage.shared_tokens == 48


def test_a_guess_that_fails_the_model_fails_no_request(llama, monkeypatch):
    _, load, _ = llama
    llm = load()
    monkeypatch.setattr(scheduler, "guess", lambda tokens: [10**9])
    assert llm.generate(prompts_of(4, 9), 8, speculate=True) == llm.generate(prompts_of(4, 9), 8)
    with pytest.raises(tg.OptionError, match="speculate should be True or False"):
        llm.generate([1], speculate=3)
