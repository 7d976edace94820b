import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_map_only

import tensorglass as tg


def assert_same(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(model, *args, tolerance=1e-5, strict=True, **options):
    """Compile, and hold the outputs and the arguments afterwards to eager PyTorch's."""
    engine = tg.compile(model, args, strict=strict, **options)
    ours, theirs = (tree_map_only(torch.Tensor, torch.clone, args) for _ in range(2))
    assert_same(engine(*ours), model(*theirs), tolerance)
    assert_same(ours, theirs, tolerance)
    return engine


def kernel_kinds(engine):
    return [kernel.name.split("_")[0] for kernel in engine.report.kernels]


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


def run_python(code, **options):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=240, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def with_specials(x, *values):
    flat = x.view(-1)
    flat[torch.randperm(len(flat))[: len(values)]] = torch.tensor(values, dtype=x.dtype)
    return x
