"""The parts of generation that need no model."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.scheduler import Scheduler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings

REQUESTS = st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 25), st.integers(0, 30), st.integers(0, 200))


@settings(max_examples=150)
@given(st.lists(REQUESTS, min_size=1, max_size=10), st.integers(6, 12), st.integers(1, 60), st.sets(st.integers(0, 40)))
def test_every_request_ends_and_reads_only_its_own_history(requests, pages, budget, failures):
    """Each slot holds the whole history that its key would depend on. The iterations in `failures` write garbage."""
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
        if iteration in failures:
            for sequence, start, end in chunks:
                slots |= {(sequence.pages[at // PAGE], at % PAGE): None for at in range(start, end)}
                sequence.must_run_alone = True
            scheduler.retract(chunks)
            continue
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
    shares = np.bincount([sampler.pick(logits[0].numpy(), n) for n in range(8000)], minlength=40) / 8000
    assert np.abs(shares - expected).max() < 0.02 and not shares[expected == 0].any()


def test_a_seed_gives_the_draws_of_numpys_default_generator():
    """Programs rely on a seed's answer staying the same."""
    sampler = Sampler(Settings(temperature=1, seed=5))
    picks = [sampler.pick(np.zeros(1000, np.float32), n) for n in range(20)]
    assert picks == (np.random.default_rng(5).random(20) * 1000).astype(int).tolist()
