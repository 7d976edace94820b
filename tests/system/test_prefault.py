"""Memory that another thread faults in ahead of its use."""

import pytest
import torch
from support.helpers import check
from torch import nn

from tensorglass.system import prefault
from tensorglass.system.pages import HUGE_PAGE
from tensorglass.system.prefault import MAX_GROWTH, MIN_BYTES, PrefaultedPages


@pytest.mark.parametrize("size", [0, 100, HUGE_PAGE + 5, MAX_GROWTH * MIN_BYTES, MAX_GROWTH * MIN_BYTES + 1])
def test_any_size_can_be_taken_and_twice(size):
    ahead = PrefaultedPages(MIN_BYTES)
    reserved = ahead._pages.address
    first = ahead.take(size)
    assert not ahead._thread.is_alive()
    assert first.address == reserved or size > MAX_GROWTH * MIN_BYTES
    assert first.size == first.bytes.size == size
    assert not first.bytes.any()
    first.bytes[:] = 1
    assert not ahead.take(100).bytes.any()


def test_nothing_is_touched_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(prefault, "available_memory", lambda: 2 * MIN_BYTES)
    assert PrefaultedPages(MIN_BYTES)._pages is None


def test_an_engine_packs_its_weights_into_the_prefaulted_block(monkeypatch):
    monkeypatch.setattr(prefault, "MIN_BYTES", 1)
    truncated = []
    truncate = prefault.Pages.truncate
    monkeypatch.setattr(prefault.Pages, "truncate", lambda block, size: truncated.append(size) or truncate(block, size))
    check(nn.Linear(96, 96), torch.randn(2, 96), threads=2)
    assert len(truncated) == 1
