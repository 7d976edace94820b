"""The garbage collector's thresholds while compiling."""

import gc
import sys
import types

import pytest

from tensorglass.system.garbage import importing_for_good, without_full_collections


@pytest.mark.parametrize("thresholds", [(700, 10, 10), (0, 10, 10)])
def test_nested_blocks_put_the_thresholds_back_and_leave_a_disabled_collector_so(thresholds):
    original = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        with without_full_collections():
            inside = gc.get_threshold()
            with without_full_collections():
                pass
            assert gc.get_threshold() == inside
        assert (inside[0] == 0) == (thresholds[0] == 0)
        assert gc.get_threshold() == thresholds
    finally:
        gc.set_threshold(*original)


def test_new_modules_join_the_oldest_generation_and_nothing_stays_frozen(monkeypatch):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)
    module = types.ModuleType("just_imported")
    with importing_for_good():
        monkeypatch.setitem(sys.modules, module.__name__, module)
    assert any(x is module for x in gc.get_objects(generation=2))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_importing_pauses_the_collector_and_leaves_it_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(ImportError), importing_for_good():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_what_the_user_has_frozen_stays_frozen(monkeypatch):
    gc.freeze()
    try:
        with importing_for_good():
            monkeypatch.setitem(sys.modules, "just_imported", types.ModuleType("just_imported"))
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
