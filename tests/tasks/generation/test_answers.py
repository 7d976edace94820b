"""An answer's text is Transformers' decoding of its tokens, whole or streamed."""

import functools
import random
import types

import pytest
from support.language_models import make_tokenizer, with_tokenizer

from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.tokenizer import LONG_TEXT_CHARACTERS

FAMILIES = ["gpt2", "llama", "t5", "bert"]
FRAGMENTS = [
    "a",
    " a",
    " ",
    "  ",
    " .",
    " n't",
    " ' ",
    " 's",
    " 've",
    "\n",
    "é",
    "😀",
    "<over>",
    "<turn>",
    "<call>",
    "b",
]
BROKEN = "\N{REPLACEMENT CHARACTER}"


@functools.cache
def model_of(family):
    tokenizer = make_tokenizer(family)
    return with_tokenizer(tokenizer), tokenizer


@pytest.fixture
def recite(monkeypatch):
    """Submit a request whose answer is these tokens."""

    def submit(llm, prompt, tokens, **settings):
        remaining = iter(tokens)
        monkeypatch.setattr(Sampler, "pick", lambda *_: next(remaining))
        return llm.submit(prompt, len(tokens), **settings)

    return submit


def random_answer(draw, tokenizer):
    """Text with stray tokens in it, some of them past the vocabulary. It may end in the middle of a character."""
    tokens = tokenizer("".join(draw.choices(FRAGMENTS, k=draw.randint(1, 8)))).input_ids
    for _ in range(draw.choice([0, 0, 1, 3]) + (not tokens)):
        tokens.insert(draw.randint(0, len(tokens)), draw.randrange(len(tokenizer) + 5))
    return tokens[: draw.randint(1, len(tokens) + 3)] + [tokenizer.eos_token_id] * draw.randint(0, 1)


@pytest.mark.parametrize("settings", [{}, {"skip_special_tokens": False}], ids=["skipping", "keeping"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generated_answers_are_decoded_as_transformers_does(family, settings, recite):
    llm, tokenizer = model_of(family)
    draw = random.Random(0)
    for _ in range(200):
        prompt = draw.choice(["Q", f"caf{BROKEN}", "x😀", "x <turn>"])
        request = recite(llm, prompt, random_answer(draw, tokenizer), **settings)
        streamed = "".join(request)
        expected = tokenizer.decode(request.tokens, **{"skip_special_tokens": True} | settings)
        assert streamed == request.result() == expected, tokenizer.convert_ids_to_tokens(request.tokens)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generated_answers_end_before_their_first_stop_string(family, recite):
    llm, tokenizer = model_of(family)
    draw = random.Random(0)
    fragments = ["a", " a", "b", "\n", "é", "😀"]
    for _ in range(150):
        text = "x" + "".join(draw.choices(fragments, k=8))
        stops = ["".join(draw.choices(fragments, k=draw.randint(1, 2))) for _ in range(2)]
        tokens = tokenizer(text).input_ids
        prefixes = (tokenizer.decode(tokens[:end]) for end in range(len(tokens) + 1))
        seen = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), text)
        expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]
        assert "".join(recite(llm, "Q", tokens, stop=stops)) == expected, (text, stops)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("said", "stop", "expected", "unsaid"),
    [
        ("Yes.<over>", "<over>", "Yes.", "<turn>more"),
        ("<turn>é<over>", "<over>", "é", "more"),
        ("Yes.<over>\n", ".<over>\n", "Yes", "more"),
        ("a<over>b<over><turn>", "<over><turn>", "ab", "more"),
        ("xa<over>b", "ab", "x", "more"),
    ],
)
def test_a_stop_string_may_hold_special_tokens_or_span_them(family, said, stop, expected, unsaid, recite):
    llm, tokenizer = model_of(family)
    request = recite(llm, "Q", tokenizer(said + unsaid).input_ids, stop=stop)
    assert ("".join(request), request.finish_reason) == (expected, "stop")
    assert request.tokens == tokenizer(said).input_ids


def test_a_stop_string_matches_the_space_that_decoding_drops_from_the_first_word(recite):
    llm, tokenizer = model_of("llama")
    assert recite(llm, "Q", tokenizer("an end").input_ids, stop=" an").result() == ""


@pytest.mark.parametrize(("skips", "expected"), [(True, "aé"), (False, "aé.")])
def test_the_text_ends_before_a_stop_token_that_the_caller_names(skips, expected, recite):
    llm, tokenizer = model_of("gpt2")
    settings = {"stop_tokens": tokenizer(".").input_ids, "skip_special_tokens": skips}
    request = recite(llm, "Q", tokenizer("aé.b").input_ids, **settings)
    assert "".join(request) == request.result() == expected
    assert request.tokens == tokenizer("aé.").input_ids


def test_the_models_own_end_token_is_decoded_as_transformers_does_even_if_it_is_not_special(recite):
    tokenizer = make_tokenizer("gpt2")
    tokenizer.eos_token = "."
    request = recite(with_tokenizer(tokenizer), "Q", tokenizer("a.b").input_ids)
    assert request.result() == tokenizer.decode(request.tokens, skip_special_tokens=True) == "a."


@pytest.mark.parametrize("family", FAMILIES)
def test_text_is_streamed_before_the_answer_ends(family, recite):
    llm, tokenizer = model_of(family)
    request = recite(llm, "Q", tokenizer("words that go on and on").input_ids)
    assert "words".startswith(next(iter(request))) and len(request.tokens) < 6
    request.cancel()
    assert "".join(request) == request.result() == tokenizer.decode(request.tokens)


@pytest.mark.parametrize("prompt", ["b", "b\n"])
def test_an_answer_that_continues_the_text_keeps_its_first_space(recite, prompt):
    llm, tokenizer = model_of("llama")
    tokens = tokenizer.convert_tokens_to_ids(["▁a", "▁n", "b"])
    assert recite(llm, prompt, tokens).result() == "a nb"
    whole = tokenizer.decode(tokenizer.encode(prompt) + tokens)
    assert prompt + "".join(recite(llm, prompt, tokens, continue_text=True)) == whole
    assert recite(llm, prompt, tokens, continue_text=True, stop=" n").result() == " a"
    assert recite(llm, prompt, tokens, continue_text=True, regex="a nb").result() == "a nb"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_is_encoded_as_a_batch_so_that_other_threads_run(monkeypatch, family):
    llm, tokenizer = model_of(family)
    own = llm._maker.prompts.tokenizer
    monkeypatch.setattr(own, "_backend", types.SimpleNamespace(encode_batch_fast=own._backend.encode_batch_fast))
    text = "a n't<turn>é " * (LONG_TEXT_CHARACTERS // 10)
    assert own.encode(text) == tokenizer.encode(text)
