"""The parts of generation that need no model."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.kv_cache import CacheLayout, PageKind
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.scheduler import Scheduler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings

REQUESTS = st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 25), st.integers(0, 30), st.integers(0, 200))
WINDOWS = st.lists(st.none() | st.integers(1, 50), min_size=1, max_size=2)


@settings(max_examples=200)
@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    WINDOWS,
    st.sampled_from([0, 0, 5]),
    st.integers(0, 30),
    st.integers(1, 60),
    st.sets(st.integers(0, 40)),
)
def test_every_request_ends_and_reads_only_its_own_history(requests, windows, state_bytes, spare, budget, failures):
    """Each slot holds the whole history that its key would depend on. The iterations in `failures` write garbage."""
    kinds = tuple(PageKind(2 + n, window) for n, window in enumerate(windows))
    layout = CacheLayout(CacheLayout(0, kinds, state_bytes).bytes_for(96) + spare, kinds, state_bytes)
    scheduler, slots, states, sequences = Scheduler(layout, budget), {}, {None: []}, []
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
        memory, fails = scheduler.memory, iteration in failures
        assert sum(pool.resident_bytes for pool in memory.all_pools) <= layout.budget
        for n, pool in enumerate(memory.pools):
            slots = {key: history for key, history in slots.items() if key[0] != n or key[1] not in pool.to_discard}
            pool.to_discard.clear()
        for sequence, start, end in chunks:
            for (n, table), at in itertools.product(enumerate(sequence.pages), range(start, end)):
                slots[n, table[at // PAGE], at % PAGE] = None if fails else sequence.tokens[: at + 1]
            if state_bytes:
                assert states[sequence.state] == sequence.tokens[:start]
                states[sequence.next_state] = None if fails else sequence.tokens[:end]
        if fails:
            for chunk in chunks:
                chunk.sequence.must_run_alone = True
            scheduler.retract(chunks)
            continue
        for sequence, start, end in chunks:
            for n, (table, window) in enumerate(zip(sequence.pages, windows, strict=True)):
                visible = range(max(start + 1 - window, 0) if window else 0, end)
                assert all(slots[n, table[at // PAGE], at % PAGE] == sequence.tokens[: at + 1] for at in visible)
            if end == len(sequence.tokens):
                sequence.append(sequence.id % 2)
    assert all(x.finish_reason == "cancelled" or len(x.tokens) == x.max_length for x in sequences)
    assert scheduler.memory.held_bytes == 0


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
