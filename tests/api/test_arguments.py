"""Checks on arguments that no kernel reads as they are."""

import pytest
import torch
from support.helpers import assert_same

import tensorglass as tg


def test_a_complex_argument_is_checked_and_a_complex_weight_is_not_shared():
    weight = torch.ones(3, dtype=torch.complex64)
    engine = tg.compile(lambda x: (x.real, weight[:2]), (weight.clone(),))
    engine(weight)[1].zero_()
    assert_same(engine(weight)[1], torch.ones(2, dtype=torch.complex64))
    for wrong in (weight[:2], weight.real, "text"):
        with pytest.raises(tg.InputError, match="'x'"):
            engine(wrong)


def test_an_input_that_needs_gradients_is_checked_all_the_same():
    engine = tg.compile(torch.exp, (torch.ones(4),))
    with torch.enable_grad(), pytest.raises(tg.InputError, match="shape"):
        engine(torch.ones(5, requires_grad=True))
