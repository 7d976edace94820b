"""`tools/other_machine.py`, with this machine standing in for the other."""

import runpy
from pathlib import Path

import numpy as np
import torch

import tensorglass as tg

TOOL = Path(__file__).parents[2] / "tools/other_machine.py"


def test_checking_fails_only_if_a_result_differs(tmp_path):
    check = runpy.run_path(str(TOOL))["check"]
    x = torch.randn(5)
    tg.compile(torch.relu, (x,)).save(tmp_path / "relu.tg")
    np.savez(tmp_path / "relu.inputs.npz", x.numpy())
    for result, fails in (x.relu(), False), (x.relu() + 1, True):
        np.savez(tmp_path / "relu.results.npz", result.numpy())
        assert check(tmp_path) is fails
