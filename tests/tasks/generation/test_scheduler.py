"""The parts of generation that need no model."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.language_models import byte_tokenizer

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.scheduler import Scheduler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.generation.text import TextStream

REQUESTS = st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 25), st.integers(0, 30), st.integers(0, 200))


@settings(max_examples=150)
@given(st.lists(REQUESTS, min_size=1, max_size=10), st.integers(6, 12), st.integers(1, 60))
def test_every_request_ends_and_reads_only_its_own_history(requests, pages, budget):
    """Each slot holds the whole history that its key would depend on."""
    scheduler, slots, sequences = Scheduler(pages, budget), {}, []
    for n, (kind, length, more, _, _) in enumerate(requests):
        tokens = [kind * (at > 20) for at in range(length)]
        sequences.append(Sequence(n, tokens, length, length + more, (), Sampler(Settings())))
    for iteration in range(5000):
        for sequence, (*_, arrives, leaves) in zip(sequences, requests, strict=True):
            if iteration == arrives:
                scheduler.waiting.append(sequence)
            if iteration == leaves < 40:
                sequence.finish_reason = "cancelled"
        if not (chunks := scheduler.plan()) and iteration > 40:
            break
        assert sum(x.end - x.start for x in chunks) <= budget and all(x.start < x.end for x in chunks)
        for sequence, start, end in chunks:
            slots |= {(sequence.pages[at // PAGE], at % PAGE): sequence.tokens[: at + 1] for at in range(start, end)}
        for sequence, _, end in chunks:
            assert all(slots[sequence.pages[at // PAGE], at % PAGE] == sequence.tokens[: at + 1] for at in range(end))
            if end == len(sequence.tokens):
                sequence.append(sequence.id % 2)
    assert all(x.finish_reason == "cancelled" or len(x.tokens) == x.max_length for x in sequences)
    assert scheduler.pool.available == pages >= scheduler.pool.touched


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 40, 1.0), (0.6, 5, 1.0), (1.5, 40, 0.6), (2.0, 9, 0.8)]
)
def test_samples_follow_the_distribution_of_transformers(temperature, top_k, top_p):
    scores = logits = torch.randn(1, 40) * 2
    for warp in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warp(None, scores)
    sampler, expected = Sampler(Settings(1, temperature, top_k, top_p, seed=0)), scores.softmax(-1)[0].numpy()
    shares = np.bincount([sampler.pick(logits[0].numpy()) for _ in range(8000)], minlength=40) / 8000
    assert np.abs(shares - expected).max() < 0.02 and not shares[expected == 0].any()


@given(st.text("ab é☃😀", max_size=20), st.lists(st.text("ab☃", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_whole_and_ends_before_the_first_stop(text, stops):
    tokenizer, shown = byte_tokenizer(), ""
    tokens, stream = tokenizer(text).input_ids, TextStream(tokenizer, tokenizer("x☃").input_ids, stops)
    for n, token in enumerate(tokens):
        shown += stream.add(token, n == len(tokens) - 1)
        if stream.has_stopped:
            break
    assert text.startswith(shown) and not any(stop in shown for stop in stops)
    assert text[len(shown) :].startswith(tuple(stops)) if any(stop in text for stop in stops) else shown == text


def test_a_prompt_that_ends_in_split_characters_leaves_no_trace_in_the_answer():
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    stream = TextStream(tokenizer, list("鬱龘😀\n".encode()), ())
    assert "".join(stream.add(byte, False) for byte in "\né x".encode()) == "\né x"
