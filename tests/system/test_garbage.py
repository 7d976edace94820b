"""The garbage collector's thresholds while compiling."""

import gc

import pytest

from tensorglass.system.garbage import without_full_collections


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
