"""A seeded share of PyTorch's operator catalogue. Each sample runs under both guards.

`make test-long` runs all of it, through catalogue.py.
"""

import random

import pytest
import torch
from support import catalogue

SHARES = {torch.float32: 180, torch.int64: 50, torch.bool: 40, torch.bfloat16: 20, torch.float64: 20, torch.uint8: 20}
PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", SHARES, ids=str)
def test_no_operator_is_wrong_and_most_are_native(dtype, part):
    names = random.Random(str(dtype)).sample(catalogue.names_for(dtype), SHARES[dtype])[part::PARTS]
    verdicts = {name: catalogue.judge_operator(name, dtype, 1, ("overflow", "underflow")) for name in names}
    assert not {name: detail for name, (verdict, detail) in verdicts.items() if verdict == "WRONG"}
    assert sum(verdict == "native" for verdict, _ in verdicts.values()) > len(names) / 2
