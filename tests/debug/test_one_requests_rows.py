"""A recording with a `request_id` holds nothing of any other request."""

import pytest
import torch

import tensorglass as tg
from tensorglass.events.requests import Batch, serving


@pytest.fixture(scope="module")
def engine():
    def model(rows, shared):
        return {"doubled": 2 * rows, "pairs": rows @ rows.t(), "total": rows.sum(0) + shared}

    shapes = ({0: torch.export.Dim("count")}, None)
    return tg.compile(model, (torch.ones(5, 3), torch.ones(3)), dynamic_shapes=shapes)


def test_of_a_batch_it_keeps_the_requests_rows_and_no_tensor_that_spans_others(engine):
    rows = torch.randn(6, 3)
    with engine.record("*", request_id="b") as recording:
        for number, ids in enumerate([("a", "c", "d"), ("a", "b", "c")]):
            with serving(ids, Batch(number, {"rows": (1, 2, 3)})):
                engine(rows, torch.ones(3))
    (iteration,) = recording
    assert (iteration.number, iteration.request_ids) == (1, ("b",))
    assert {name: x.tolist() for name, x in iteration.items()} == {
        "rows": rows[1:3].tolist(),
        "output.doubled": (2 * rows[1:3]).tolist(),
    }


def test_a_call_whose_rows_are_unknown_is_kept_only_if_it_serves_no_other(engine):
    with engine.record("output.total", request_id="b") as recording:
        for ids in [], ["a"], ["a", "b"], ["b"]:
            with tg.request_ids(ids):
                engine(torch.ones(len(ids) + 2, 3), torch.ones(3))
    assert [(x.request_ids, x["output.total"].tolist()) for x in recording] == [(("b",), [4, 4, 4])]


@pytest.mark.parametrize("settings", [{"request_id": 1.5}, {"request_id": 1, "statistics": True}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(tg.OptionError, match="request_id"):
        tg.DebugConfig(**settings)
