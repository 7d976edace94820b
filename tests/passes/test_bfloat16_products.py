"""Matmuls of two bfloat16 operands use the bfloat16 dot product, and give what widening them gives."""

import math

import pytest
import torch
from support.helpers import assert_same
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu import backend
from tensorglass.backends.cpu.isa import select_target

TARGET = "cpu:avx512+bf16"


def small_integers(*shape):
    """Make an operand whose sums are exact in float32, in any order."""
    return torch.randint(-8, 9, shape).bfloat16()


def microkernels(engine):
    return [code.symbol for code in engine._core.specializations.runner.program.code if code.symbol.startswith("tile")]


def test_two_activations_of_odd_sizes_and_any_layout():
    def products(a, b, c):
        return a @ b, a @ c.mT, b.mT @ b, a @ b[0], a[..., 1:67:2] @ b[:, :33, 2:]

    a, b, c = small_integers(2, 13, 67), small_integers(2, 67, 53), small_integers(2, 35, 67)
    a[0, 3, 66] = math.nan
    b[1, 66, 52] = math.inf
    engine = tg.compile(products, (a, b, c), target=TARGET, guard="overflow", strict=True)
    assert all("bfloat16_bfloat16" in symbol for symbol in microkernels(engine))
    want = tuple(x.bfloat16() for x in products(a.float(), b.float(), c.float()))
    assert_same(engine(a, b, c), want, tolerance=0)


def test_two_activations_with_any_number_of_batches():
    def products(a, b):
        return a @ b, a @ a.mT

    def operands(batch, heads):
        return small_integers(batch, heads, 33, 35), small_integers(batch, heads, 35, 67)

    batches = {0: torch.export.Dim("batch"), 1: torch.export.Dim("heads")}
    engine = tg.compile(products, operands(2, 3), dynamic_shapes=(batches, batches), target=TARGET, guard="overflow")
    assert all("bfloat16_bfloat16" in symbol for symbol in microkernels(engine))
    for a, b in operands(1, 1), operands(3, 2), operands(0, 2):
        want = tuple(x.bfloat16() for x in products(a.float(), b.float()))
        assert_same(engine(a, b), want, tolerance=0)


def test_a_linear_layer_with_any_number_of_rows():
    layer = nn.Linear(65, 50).bfloat16().requires_grad_(False)
    layer.weight.copy_(small_integers(50, 65))
    layer.bias.copy_(small_integers(50))
    rows = ({0: torch.export.Dim.DYNAMIC},)
    engine = tg.compile(layer, (small_integers(9, 65),), dynamic_shapes=rows, target=TARGET, guard="overflow")
    assert all("bfloat16_bfloat16" in symbol for symbol in microkernels(engine))
    for x in small_integers(1, 65), small_integers(30, 65):
        want = x.float() @ layer.weight.float().T + layer.bias.float()
        assert torch.equal(engine(x), want.bfloat16())


@pytest.mark.parametrize(("float32_rows", "chosen"), [(8, TARGET), (80, "cpu:avx512+fadd")])
def test_amd_takes_the_dot_product_if_most_of_the_work_is_in_bfloat16(monkeypatch, float32_rows, chosen):
    def on_amd(requested, precision="float32"):
        return select_target(requested or (TARGET if precision == "bfloat16" else "cpu:avx512+fadd"))

    monkeypatch.setattr(backend, "select_target", on_amd)
    operands = small_integers(32, 32), torch.randn(float32_rows, 32)
    engine = tg.compile(lambda a, x: (a @ a, x @ a.float()), operands)
    assert engine.report.target == chosen
    assert torch.equal(engine(*operands)[0], (operands[0].float() @ operands[0].float()).bfloat16())
