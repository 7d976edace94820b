"""A seeded share of PyTorch's operator catalogue. Each sample runs under both guards.

After a change that makes an operator native, `python tests/support/catalogue.py --sweep quick --update` records it.
"""

import pytest
import torch
from support import catalogue
from support.helpers import LONG, long_except

QUICK = catalogue.SWEEPS["quick"]
PARTS = 4


@pytest.mark.skipif(LONG, reason="the catalogue's long sweep includes these samples")
@pytest.mark.parametrize("part", long_except(range(PARTS), 0))
@pytest.mark.parametrize("dtype", QUICK, ids=str)
def test_no_operator_is_wrong_and_each_keeps_its_verdict(dtype, part):
    names = catalogue.names_covered(dtype, QUICK[dtype])[part::PARTS]
    results = {name: catalogue.judge_samples(name, dtype, QUICK[dtype]) for name in names}
    assert not {name: verdicts["WRONG"] for name, verdicts in results.items() if "WRONG" in verdicts}
    assert catalogue.verdict_changes("quick", dtype, results) == []


def test_a_verdict_that_changes_either_way_is_reported(tmp_path, monkeypatch):
    def changes(results):
        return catalogue.verdict_changes("quick", torch.bool, results)

    monkeypatch.setattr(catalogue, "VERDICT_FOLDER", tmp_path)
    first, second, *_ = catalogue.names_covered(torch.bool, QUICK[torch.bool])
    results = {first: {"native": ""}, second: {"fallback": ""}}
    assert "is missing" in changes(results)[0]
    catalogue.record_verdicts("quick", torch.bool, results)
    assert changes(results) == changes({first: {"MISSES THE TOLERANCE": "", "eager fails": ""}}) == []
    assert len(changes({first: {"native": "", "does not export": ""}, second: {"native": ""}})) == 2


def test_only_an_operator_that_draws_numbers_escapes_the_comparison():
    def verdict(dropout_p):
        sample = catalogue.samples_of(name, torch.float32, 1)[0]
        sample.kwargs["dropout_p"] = dropout_p
        return catalogue.judge(name, sample, deny=["aten.scaled_dot_product_attention"])[0]

    name = "nn.functional.scaled_dot_product_attention"
    assert (verdict(0.0), verdict(0.5)) == ("fallback", "random")
