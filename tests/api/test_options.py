"""How options are checked and interpreted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import tensorglass as tg


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stict": True}, "Did you mean 'strict'"),
        ({"threads": 0}, "from 1 to"),
        ({"precision": "int3"}, "not available"),
        ({"target": "tpu"}, "no target 'tpu'"),
        ({"deny": "aten.relu"}, "should be a list"),
        ({"deny": ["aten.rellu"]}, "Did you mean 'aten.relu'"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises(tg.OptionError, match=message):
        tg.compile(F.relu, (torch.tensor([0.5, 1.0, 2.0]),), **options)


def test_the_backend_knows_operators_by_the_models_names(dynamo):
    with pytest.raises(BackendCompilerFailed, match=r"aten.linear.*deny list"):
        dynamo(nn.Linear(4, 4), options={"deny": ["aten.linear"], "strict": True})(torch.randn(2, 4))
