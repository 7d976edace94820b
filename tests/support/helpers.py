import collections
import contextlib
import functools
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import tensorglass as tg

# `make test-long` sets this, and the tests that sample then take far more samples.
LONG = bool(os.environ.get("TENSORGLASS_LONG_TESTS"))


def long_except(values, *quick):
    """Mark all of a test's parameter values as `long` but for `quick`, which `make test` keeps."""
    assert set(quick) <= set(values)
    return [value if value in quick else pytest.param(value, marks=pytest.mark.long) for value in values]


def assert_same(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(model, *args, tolerance=1e-5, strict=True, **options):
    """Compile, and hold the outputs and the arguments afterwards to eager PyTorch's."""
    engine = tg.compile(model, args, strict=strict, **options)
    ours, theirs = (tree_map_only(torch.Tensor, torch.clone, args) for _ in range(2))
    assert_same(engine(*ours), model(*theirs), tolerance)
    assert_same(ours, theirs, tolerance)
    return engine


def check_at_any_thread_count(engine, model, x, threads):
    """Hold the result on one thread to eager PyTorch's, and that on `threads` to the same bits."""
    engine.threads = 1
    alone = engine(x)
    assert_same(alone, model(x))
    engine.threads = threads
    assert torch.equal(engine(x), alone)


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


def with_statistics(model):
    """In eval mode, with norms that are far from the identity."""
    for layer in model.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.3, 2)
        if "Norm" in type(layer).__name__:
            for parameter in layer.parameters(recurse=False):
                parameter.data.uniform_(0.5, 1.5)
    return model.eval()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.up = nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(5, 8)
        self.act, self.skip, self.norm = nn.ReLU(), nn.Identity(), nn.LayerNorm(8)

    def forward(self, x):
        y = self.act(self.up(self.act(self.q(x) @ self.k(x).T)))
        y += self.skip(x)
        return self.norm(y)


def hooked(model, *args):
    """Each module's first output, by its name in an engine."""
    seen, calls = {}, collections.Counter()

    def keep(path, module, inputs, output):
        if isinstance(output, torch.Tensor):
            seen[path + f"@{calls[path]}" * bool(calls[path])] = output.clone()
        calls[path] += 1

    with contextlib.ExitStack() as hooks:
        for path, module in list(model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(functools.partial(keep, path)))
        model(*args)
    return seen
