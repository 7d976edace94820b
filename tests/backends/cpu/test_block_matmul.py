"""Matmuls by block-quantized weights, with the activations that a language model gives them."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.assembly import VECTOR_ON_STACK, innermost_loops
from support.helpers import relative_error
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.codegen import helper_module
from tensorglass.backends.cpu.isa import Tile, select_target
from tensorglass.backends.cpu.kernels.block_microkernels import BlockQuantizedMicrokernel, WeightBlocks
from tensorglass.backends.cpu.kernels.block_multipliers import multiplier_for
from tensorglass.backends.cpu.tuner import CpuTuner
from tensorglass.compiler import precision as precision_step
from tensorglass.ir.blocks import BLOCK, BLOCK_BITS
from tensorglass.passes.precision import lower_precision, narrow_activations, quantize_in_blocks

ROWS = ({0: torch.export.Dim("rows")},)


@pytest.fixture(autouse=True)
def as_in_a_language_model(monkeypatch):
    def lower(*arguments):
        return narrow_activations(quantize_in_blocks(lower_precision(*arguments), head=None))

    monkeypatch.setattr(precision_step, "lower_precision", lower)


def rounded_in_blocks(x):
    blocks = F.pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    integers = (blocks * (torch.tensor(127.0) / largest)).round().nan_to_num()
    return (integers.double() * largest / 127).flatten(-2)[..., : x.shape[-1]]


def rounded_in_rows(x):
    scale = x.abs().amax(-1, keepdim=True) * (1 / 32767)
    return (x * (1 / scale)).round().nan_to_num().double() * scale


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("cpu:avx512+vnni", "int4"),
        ("cpu:avx512+vnni", "int8"),
        ("cpu:avx2", "int4"),
        ("cpu:neon+dotprod", "int4"),
        long("cpu:avx2", "int8"),
        *(long(f"cpu:{isa}", x) for isa in ("avx512", "avx2+vnni", "neon", "generic") for x in ("int4", "int8")),
    ],
)
def test_products_are_those_of_the_quantized_operands_in_any_batch(target, precision):
    layer, x = nn.Linear(2101, 90), torch.randn(151, 2101)
    layer.weight.normal_()
    # The largest products of either sign, which must not saturate. Then zeros, and an outlier.
    x[0], x[1], layer.weight[0], layer.weight[1] = 9, -9, -0.5, 7 / 16
    layer.weight[1, ::BLOCK] = -0.5
    x[2], layer.weight[2], x[3, 40] = 0, 0, 1000
    engine = tg.compile(layer, (x,), dynamic_shapes=ROWS, precision=precision, target=target, guard="overflow")
    stored = torch.from_numpy(engine._core.specializations.weights["weight"])
    got = engine(x)
    rounded = rounded_in_blocks(x) if precision == "int4" else rounded_in_rows(x)
    want = F.linear(rounded, stored.double(), layer.bias.double())
    assert max(map(relative_error, got.double(), want)) < 1e-5
    for rows in 1, 2, 3, 8, 37:
        assert torch.equal(engine(x[5 : 5 + rows]), got[5 : 5 + rows])


def test_panels_that_share_a_task_are_each_unpacked():
    layer, x = nn.Linear(64, 5000), torch.randn(2, 21, 64)
    engine = tg.compile(layer, (x,), precision="int4", guard="overflow")
    stored = torch.from_numpy(engine._core.specializations.weights["weight"])
    want = F.linear(rounded_in_blocks(x), stored.double(), layer.bias.double())
    assert relative_error(engine(x).double(), want) < 1e-5


def test_a_stack_of_weights_takes_transposed_activations():
    weights, x = torch.randint(-8, 8, (3, 96, 50)).float(), torch.randn(3, 96, 40)
    weights[:, ::BLOCK] = -8  # So that they are quantized exactly.
    engine = tg.compile(lambda x: torch.bmm(x.mT, weights), (x,), precision="int4", guard="overflow")
    assert relative_error(engine(x), x.mT @ weights) < 0.01


def test_what_is_not_finite_stays_in_its_row_or_column():
    layer, x = nn.Linear(64, 4), torch.randn(5, 64)
    x[1, 3] = layer.weight[2, 40] = torch.nan
    x[2, 63], x[3], x[4] = -torch.inf, 1e-42, 1e30
    assert torch.equal(tg.compile(layer, (x,), precision="int4")(x).isfinite(), layer(x).isfinite())


def test_every_tuned_blocking_gives_the_same_bits(empty_cache, monkeypatch):
    layer, x, raced, fastest = nn.Linear(2500, 48), torch.randn(70, 2500), [], CpuTuner.fastest

    def pick(tuner, programs, threads):
        """Timing decides nothing in a test, so the candidate with the shortest block of K wins."""
        raced.append(fastest(tuner, programs, threads))
        return list(programs)[-1]

    monkeypatch.setattr(CpuTuner, "fastest", pick)
    plain = tg.compile(layer, (x,), precision="int4")(x)
    assert torch.equal(tg.compile(layer, (x,), precision="int4", tune=True, deterministic=True)(x), plain)
    assert len(raced) == 1


@pytest.mark.parametrize(
    ("target", "precision", "rows", "instruction"),
    [
        ("cpu:avx512+vnni", "w4a8", 4, "vpdpbusd"),
        ("cpu:avx512+vnni", "int8 blocks", 4, "vpdpwssd"),
        ("cpu:avx512+vnni", "int4", 4, "vpdpwssd"),
        ("cpu:avx512", "w4a8", 4, "vpmaddubsw"),
        ("cpu:avx2+vnni", "w4a8", 6, "vpdpbusd"),
        ("cpu:avx2+vnni", "int8 blocks", 6, "vpdpwssd"),
        ("cpu:avx2", "w4a8", 6, "vpmaddubsw"),
        ("cpu:avx2", "int8 blocks", 6, "vpmaddwd"),
        ("cpu:neon+dotprod", "w4a8", 4, "sdot"),
    ],
)
def test_a_prompts_tile_uses_the_best_instruction(target, precision, rows, instruction):
    target = select_target(target).as_built()
    tile = Tile(rows, target.isa.tiles[0][1], target.isa.lanes)
    multiplier = multiplier_for(target, target.operand_type(precision), BLOCK_BITS[precision])
    weights = WeightBlocks(multiplier, tile.width, is_unpacked=True)
    microkernel = BlockQuantizedMicrokernel(tile, weights, has_block_activations=precision == "w4a8", prefetches=1)
    loop = max(innermost_loops(assembly(helper_module(microkernel, target))), key=len)
    assert loop.count(instruction) == tile.rows * tile.vectors * 8
    if target.dot:  # Without one, each product takes a further register, and a few vectors may spill.
        assert not re.search(VECTOR_ON_STACK, loop)
