import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.encoder_decoders import answer
from support.language_models import prompts_of

import tensorglass as tg
from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.beams import BeamSearch
from tensorglass.tasks.generation.kv_cache import CacheLayout, PageKind
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.scheduler import Scheduler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.generation.source import EncoderInput

PROMPTS = prompts_of(1, 16, 37)
# So many tokens end an answer that hypotheses of many lengths compete.
ENDS = list(range(0, 300, 25))


@pytest.mark.parametrize(
    "search",
    [
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 1},
        {"num_beams": 3, "length_penalty": 1.5, "early_stopping": "never", "min_length": 20},
        {"num_beams": 2, "length_penalty": -0.5},
    ],
)
def test_a_decoder_s_beams_find_what_transformers_finds(llama, search):
    model, load, _ = llama
    expected = [answer(model, x, max_new_tokens=24, eos_token_id=ENDS, pad_token_id=0, **search) for x in PROMPTS]
    for llm in load(), load(max_batch_tokens=2):
        assert llm.generate(PROMPTS, 24, stop_tokens=ENDS, **search) == expected and llm.usage.pages_held == 0


def test_beams_share_the_pages_of_their_prompt(llama):
    llm = llama[1]()
    request = llm.submit(prompts_of(10 * PAGE + 3)[0], 8, num_beams=4)
    held = []
    while llm.step():
        held.append(llm.usage.pages_held)
    assert 11 < max(held) <= 14 and request.finish_reason == "length" and len(request.tokens) == 8


def test_a_stop_string_ends_a_beam(llama):
    llm = llama[1]()
    stops = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    request = llm.submit("Once", 40, num_beams=3, stop=stops, length_penalty=0)
    assert not set(request.result()) & set(stops) and request.finish_reason == "stop"


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_beams": 0},
        {"num_beams": 2, "top_p": 0.5},
        {"num_beams": 10**9},
        {"length_penalty": float("nan")},
        {"early_stopping": "always"},
        {"no_repeat_ngram_size": -1},
        {"forced_bos_token_id": 3},
    ],
)
def test_a_wrong_setting_of_a_search_is_named(llama, wrong):
    with pytest.raises(tg.OptionError, match=next(iter(wrong)).removeprefix("num_")):
        llama[1]().generate([1], **wrong)


def scores_after(tokens):
    return np.random.default_rng(tokens).normal(size=12).astype(np.float32)


def searching(number, length, more, width, source=None):
    search = BeamSearch(Settings(num_beams=width))
    tokens = [at % 3 for at in range(length)]
    return Sequence(number, tokens, length, length + more, (), Sampler(Settings()), source=source, search=search)


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(2, 3)), min_size=1, max_size=3),
    st.sampled_from([([None], 0, True), ([None], 0, False), ([None, 9], 0, False), ([20], 5, False)]),
    st.integers(1, 30),
    st.sets(st.integers(0, 30), max_size=5),
)
def test_each_beam_reads_its_own_history_in_the_least_memory(requests, model, budget, failures):
    """A slot holds the whole history that its key would depend on. The iterations in `failures` write garbage."""
    windows, state_bytes, has_encoder = model
    kinds = tuple(PageKind(2 + n, window) for n, window in enumerate(windows))
    sources = [EncoderInput(np.zeros(20), 20) if has_encoder else None for _ in requests]
    sequences = [searching(n, *request, sources[n]) for n, request in enumerate(requests)]
    sizes = CacheLayout(0, kinds, state_bytes)
    least = max(sizes.bytes_for(length + more, width, length) for length, more, width in requests)
    scheduler = Scheduler(CacheLayout(least + has_encoder * 2 * sizes.page_bytes, kinds, state_bytes), budget)
    scheduler.waiting += sequences
    pages, states = {}, {None: []}
    for iteration in itertools.count():
        if not (chunks := scheduler.plan()):
            break
        assert sum(x.end - x.start for x in chunks) <= budget and iteration < 5000
        for n, pool in enumerate(scheduler.memory.pools):
            for page, copy in pool.to_copy:
                pages[n, copy] = dict(pages[n, page])
            pool.to_copy.clear()
        fails = iteration in failures
        for beam, start, end in chunks:
            if beam.source and not beam.source.is_encoded:
                pages |= {(0, page): {0: beam.source} for page in beam.source.pages}
                beam.source.is_encoded = True
            for (n, table), at in itertools.product(enumerate(beam.pages), range(start, end)):
                history = (beam.source, beam.tokens[: at + 1])
                pages.setdefault((n, table[at // PAGE]), {})[at % PAGE] = None if fails else history
            if state_bytes:
                assert states[beam.state] == beam.tokens[:start]
                states[beam.next_state] = None if fails else beam.tokens[:end]
        if fails:
            scheduler.retract(chunks)
            continue
        for beam, start, end in chunks:
            assert not beam.source or all(pages[0, page] == {0: beam.source} for page in beam.source.pages)
            for n, (table, window) in enumerate(zip(beam.pages, windows, strict=True)):
                for at in range(max(start + 1 - window, 0) if window else 0, end):
                    assert pages[n, table[at // PAGE]][at % PAGE] == (beam.source, beam.tokens[: at + 1])
            if end == len(beam.tokens):
                beam.offer_to_search(scores_after(beam.tokens))
    assert scheduler.memory.held_bytes == 0
    for sequence, (length, more, width) in zip(sequences, requests, strict=True):
        alone = BeamSearch(Settings(num_beams=width))
        alone.start(sequence.tokens[:length], length + more, (), None)
        while alone.beams:
            alone.advance(np.stack([scores_after(beam.tokens) for beam in alone.beams]))
        assert sequence.tokens == alone.best.tokens and sequence.finish_reason == "length"
