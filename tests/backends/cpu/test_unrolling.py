"""A large pointwise kernel takes several registers at a time, and gives the bits that a small one does."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import long_except, with_specials

import tensorglass as tg
from tensorglass.backends.cpu.kernels import loops
from tensorglass.backends.cpu.kernels.unrolling import MIN_ELEMENTS, unrolled_vectors

CASES = {
    "softplus": (lambda x, y: F.softplus(x) * y, torch.float32),
    "rare paths": (lambda x, y: (x * 1e5).sin() + x**y, torch.float32),
    "float16": (lambda x, y: torch.where(x > y, x.exp(), y), torch.float16),
    "bytes": (lambda x, y: x // (y | 1) + x.clamp(2, 9), torch.int8),
}


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("name", long_except(list(CASES), "softplus"))
@pytest.mark.parametrize("shape", long_except([(1, MIN_ELEMENTS + 77), (500, 577)], (500, 577)), ids=str)
def test_unrolling_changes_no_bit(name, shape, monkeypatch):
    model, dtype = CASES[name]
    x = with_specials(torch.randn(shape) * 9, torch.nan, torch.inf, 0).to(dtype)
    y = (torch.randn(shape[0], 1) * 9).to(dtype)
    unrolled = []
    monkeypatch.setattr(loops, "unrolled_vectors", lambda *loop: unrolled.append(loop) or unrolled_vectors(*loop))
    engine = tg.compile(model, (x, y), strict=True, dynamic_shapes=({1: torch.export.Dim.DYNAMIC}, None))
    assert len(unrolled) == 1
    for columns in (shape[1], 64, 63, 3):
        part = x[:, :columns].contiguous()
        with monkeypatch.context() as patch:
            patch.setattr(loops, "should_unroll", lambda *_: False)
            want = tg.compile(model, (part, y), strict=True)(part, y)
        torch.testing.assert_close(engine(part, y), want, rtol=0, atol=0, equal_nan=True)
