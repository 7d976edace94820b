"""Models that keep more than one kind of page, or a state, or that compute attention in a way of their own."""

import numpy as np
import pytest
import torch
import transformers
from support.encoder_decoders import answer
from support.families import LONG_ROPE, PAGE, family, page
from support.helpers import assert_same
from support.language_models import greedy, prompts_of
from transformers.models.mistral import modeling_mistral

import tensorglass as tg


def compiled(model, folder, **options):
    """Return a function that opens a fresh copy of the compiled model."""
    tg.LanguageModel(model, strict=True, threads=1, **options).save(folder / "model.tg")
    return lambda **options: tg.load(folder / "model.tg", threads=1, **options)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A model with a convolution and a recurrent state, which follow an attention layer's writes to its pages."""
    model = family("qwen3_5_text", layer_types=["full_attention", "linear_attention"])
    return model, compiled(model, tmp_path_factory.mktemp("hybrid"))


def test_the_table_of_families_is_current():
    assert page() == PAGE.read_text(), "Run `python -m support.families` in tests/."


@pytest.mark.long
@pytest.mark.parametrize(
    "kind", ["deepseek_v2", "falcon", "falcon_h1", "gemma4_text", "gpt_neo", "jetmoe", "lfm2", "mamba", "mpt"]
)
def test_a_family_is_native_and_gives_the_tokens_of_transformers_in_any_chunks(kind, tmp_path):
    model, prompts = family(kind), prompts_of(5, 37)
    load = compiled(model, tmp_path)
    # A call that copied a cache, and did not update it in place, would not fit this limit.
    whole, chunked = load(), load(max_batch_tokens=7, memory_limit=120_000)
    assert whole.generate(prompts, 12) == chunked.generate(prompts, 12) == [greedy(model, x, 12) for x in prompts]
    assert np.array_equal(whole.logits(prompts[1]), chunked.logits(prompts[1]))


def test_a_state_gives_the_same_bits_in_any_chunks_and_any_batch(hybrid):
    model, load = hybrid
    prompt, *others = prompts_of(45, 9, 2)
    alone = load().logits(prompt)
    assert_same(torch.from_numpy(alone), model(torch.tensor([prompt])).logits[0], 1e-4)
    for max_batch_tokens in (1, 5, 30):
        llm = load(max_batch_tokens=max_batch_tokens)
        requests = [llm.submit(x, 8) for x in others]
        assert np.array_equal(llm.logits(prompt), alone)
        assert [x.result() for x in requests] == [greedy(model, x, 8) for x in others]


def test_each_beam_goes_on_from_its_parent_s_state(hybrid):
    model, load = hybrid
    (prompt,) = prompts_of(12)
    llm = load(max_batch_tokens=2)
    assert llm.generate(prompt, 10, num_beams=3) == answer(model, prompt, max_new_tokens=10, num_beams=3)
    assert llm.usage.pages_held == 0


def test_a_state_is_computed_again_after_a_preemption_and_is_never_shared_or_guessed(hybrid):
    model, load = hybrid
    prompts = [[7, 8, 9] * 6 + [n] for n in range(3)]
    llm = load(cache_bytes=11 * load().usage.page_bytes)
    assert llm.generate(prompts, 50, speculate=True) == [greedy(model, x, 50) for x in prompts]
    assert llm.usage.preemptions and llm.usage.pages_held == llm.usage.shared_tokens == 0


def test_an_iteration_that_fails_after_its_writes_leaves_the_states_as_they_were(hybrid, monkeypatch):
    model, load = hybrid
    call = tg.Engine.__call__

    def fail_afterwards(engine, tokens, *others):
        result = call(engine, tokens, *others)
        if len(tokens) > 1 and 299 in tokens:
            raise LookupError("no such luck")
        return result

    monkeypatch.setattr(tg.Engine, "__call__", fail_afterwards)
    llm = load()
    early = llm.submit([5, 6, 7], 9)
    llm.step()
    bad = llm.submit([4, 299])
    assert early.result() == greedy(model, [5, 6, 7], 9) and bad.finish_reason == "error"


def test_a_loop_over_tokens_does_not_make_a_call_copy_its_caches(hybrid):
    roomy, tight = (hybrid[1](cache_bytes=size, memory_limit=100_000) for size in (1 << 24, 1 << 16))
    assert roomy.generate([1, 2, 3], 4) == tight.generate([1, 2, 3], 4)


def test_a_budget_too_small_for_a_state_is_refused(hybrid):
    with pytest.raises(tg.OptionError, match="recurrent state takes"):
        hybrid[1](cache_bytes=5000)


def test_a_window_frees_its_pages_beside_a_full_layer(tmp_path):
    model, (prompt,) = family("gemma3_text"), prompts_of(160)
    load = compiled(model, tmp_path)
    llm = load(cache_bytes=7 * load().usage.page_bytes)
    assert llm.context_length == 12 * 16  # The window takes two of its layer's pages, and the other layer the rest.
    request = llm.submit(prompt, 20)
    next(iter(request))
    assert llm.usage.pages_held == 6
    assert request.result() == greedy(model, prompt, 20)
    roomy = load()
    assert roomy.generate(prompt, 20) == roomy.generate(prompt, 20) == request.tokens
    assert roomy.usage.shared_tokens == 144


@pytest.mark.parametrize("kind", ["phi3", pytest.param("llama", marks=pytest.mark.long)])
def test_longrope_goes_by_each_requests_own_length(kind):
    """Phi-3 computes a sequence again when it passes the threshold of 40, and Llama keeps its earlier keys."""
    model = family(kind, num_hidden_layers=1, rope_parameters=LONG_ROPE)
    prompts = [([3, 4, 5, 6, 7] * 9)[:length] for length in (45, 5, 35, 40)]
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    llm = tg.LanguageModel(model, strict=True, max_batch_tokens=32)
    assert llm.generate(prompts, 12) == expected == [llm.generate(x, 12, speculate=True) for x in prompts]


def test_a_model_that_differs_only_in_cached_decoding_is_refused():
    model = family("llama")
    model.model.norm.register_forward_hook(
        lambda module, args, y: y * 2 if y.shape[:2] == (2, 1) else y  # Only Transformers' decoding has this shape.
    )
    with pytest.raises(tg.CaptureError, match="logits change"):
        tg.LanguageModel(model)


def test_a_model_whose_own_cache_fails_is_checked_without_it(monkeypatch):
    model, (prompt,) = family("llama"), prompts_of(9)
    expected = greedy(model, prompt, 4)

    def fail(*_, **__):
        raise RuntimeError("The sizes must match.")

    monkeypatch.setattr(transformers.DynamicCache, "update", fail)
    assert tg.LanguageModel(model).generate(prompt, 4) == expected


def test_the_check_reaches_past_a_window_that_the_models_own_attention_ignores(monkeypatch):
    own = modeling_mistral.eager_attention_forward
    monkeypatch.setattr(
        modeling_mistral, "eager_attention_forward", lambda *args, **kw: own(*args[:4], _causal(*args[1:3]), **kw)
    )
    with pytest.raises(tg.CaptureError, match="logits change"):
        tg.LanguageModel(family("mistral"))


def _causal(q, k):
    return torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1 + k.shape[2] - q.shape[2])
