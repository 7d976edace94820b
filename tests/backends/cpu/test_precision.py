import logging
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.assembly import VECTOR_ON_STACK, innermost_loops
from support.helpers import assert_same, kernel_kinds, relative_error
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.codegen import helper_module
from tensorglass.backends.cpu.isa import DOT_EXTENSIONS, ISAS, Tile, select_target
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, GemmMicrokernel
from tensorglass.backends.cpu.tuner import CpuTuner
from tensorglass.ir.types import DType

# A set or an instruction that this machine lacks is spelled out in others, with the same layouts.
TARGETS = [(f"cpu:{isa}", precision) for isa in ISAS for precision in ("int8", "bfloat16")]
TARGETS += [
    (f"cpu:{isa}+{dot[0]}", precision) for (isa, precision), dot in DOT_EXTENSIONS.items() if precision != "float32"
]


def rounded(x, precision, dims):
    if precision == "bfloat16":
        return x.bfloat16().double()
    scale = x.abs().amax(dims, keepdim=True) * (1 / 127)
    return (x * (1 / scale)).round().nan_to_num().double() * scale


def operands(x, weight, target, precision, dims):
    is_rounded = select_target(target).operand_type(precision) is not DType.F32
    return rounded(x, precision, dims) if is_rounded else x.double(), rounded(
        weight, precision, [*range(1, weight.dim())]
    )


@pytest.mark.parametrize(("target", "precision"), TARGETS)
def test_products_are_exactly_those_of_the_rounded_operands(target, precision):
    for rows, depth, columns in (13, 1101, 50), (1, 16, 7):
        layer, x = nn.Linear(depth, columns), torch.randn(rows, depth)
        x[0], layer.weight[0], layer.weight[1] = 9, 0.5, 0  # The largest products, which must not saturate.
        got = tg.compile(layer, (x,), precision=precision, target=target, guard="overflow")(x)
        want = F.linear(*operands(x, layer.weight, target, precision, [1]), layer.bias.double())
        assert_same(got.double(), want, 2e-5)
    layer, x = nn.Conv2d(20, 9, 3, stride=2, padding=1), torch.randn(2, 20, 7, 8)
    got = tg.compile(layer, (x,), precision=precision, target=target, guard="overflow")(x)
    want = F.conv2d(*operands(x, layer.weight, target, precision, [1, 2, 3]), layer.bias.double(), 2, 1)
    assert_same(got.double(), want, 2e-5)


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("cpu:avx2", "int8", "vpmaddwd"),
        ("cpu:avx512", "int8", "vpmaddwd"),
        ("cpu:avx2+vnni", "int8", "vpdpbusd"),
        ("cpu:avx512+vnni", "int8", "vpdpbusd"),
        ("cpu:neon+dotprod", "int8", "sdot"),
        ("cpu:avx2", "bfloat16", "vfmadd"),
        ("cpu:avx512+bf16", "bfloat16", "vdpbf16ps"),
        ("cpu:neon+bf16", "bfloat16", "bfdot"),
    ],
)
def test_each_tile_uses_its_instruction_and_spills_nothing(target, precision, instruction):
    target = select_target(target).as_built()
    tile = Tile(*target.isa.tiles[0], target.isa.lanes)
    types = target.operand_type(precision), DType.I8 if precision == "int8" else DType.BF16
    loop = max(innermost_loops(assembly(helper_module(GemmMicrokernel(tile, False, 1, types=types), target))), key=len)
    assert loop.count(instruction) == tile.rows * tile.vectors * UNROLL and not re.search(VECTOR_ON_STACK, loop)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(96, 64), nn.Linear(64, 96, bias=False)
        self.q, self.k, self.head.weight = nn.Linear(64, 480), nn.Linear(64, 480), self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        return x, self.head(x), self.q(x) @ self.k(x).mT


@pytest.mark.parametrize(("precision", "share", "error"), [("int8", 0.4, 0.02), ("bfloat16", 0.65, 0.005)])
def test_weights_shrink_and_an_engine_keeps_its_precision_on_any_machine(precision, share, error, tmp_path):
    model, dims = Tied(), ({0: torch.export.Dim("n")},)
    engine = tg.compile(model, (torch.arange(5),), dynamic_shapes=dims, precision=precision)
    assert engine.report.weight_bytes < share * 4 * sum(x.numel() for x in model.parameters())
    got, want = engine(tokens := torch.arange(40)), model(tokens)
    assert torch.equal(got[0], want[0]) and 0 < relative_error(got[2], want[2]) < error
    engine.save(tmp_path / "a.tg")
    assert_same(tg.load(tmp_path / "a.tg")(tokens), got, 0)
    other = tg.load(tmp_path / "a.tg", target="cpu:generic")
    assert other.report.precision == precision and relative_error(other(tokens)[2], got[2]) < error
    assert tg.compare(engine, model, (tokens,)).first is None
    assert tg.compare(engine, tg.compile(model, (tokens,)), (tokens,), tolerance=1e-5).first.name == "head"


def test_nan_and_zero_rows_in_int8():
    layer, x = nn.Linear(32, 4), torch.randn(3, 32)
    x[0], x[1, 3] = 0, torch.nan
    got = tg.compile(layer, (x,), precision="int8")(x)
    assert torch.equal(got[0], layer.bias) and got[1].isnan().all() and got[2].isfinite().all()


def test_the_backend_rounds_weights_again_when_they_change(dynamo):
    layer, x = nn.Linear(64, 8), torch.randn(4, 64)
    fast = dynamo(layer, options={"precision": "int8"})
    for _ in range(2):
        assert 1e-4 < relative_error(fast(x), layer(x)) < 0.02
        layer.weight.mul_(-3)


def test_calibration_leaves_the_sensitive_layer_in_float32(caplog):
    model, calls = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))), [(torch.randn(8, 32),) for _ in range(3)]
    model[1].bias[0], model[2].weight[:, 0] = 500, 0  # An outlier takes all the range of the third layer's input.

    def build(budget):
        return tg.compile(model, calls[0], precision="int8", calibration=calls, error_budget=budget)

    with caplog.at_level(logging.INFO, "tensorglass"):
        engine = build(0.03)
    assert (
        engine.report.float32_layers == ("2",)
        and "except in 1 layer\n  2" in repr(engine.report)
        and "['2']" in caplog.text
    )
    assert max(relative_error(engine(x), model(x)) for (x,) in calls) <= 0.03
    assert build(10).report.float32_layers == () and len(build(0).report.float32_layers) == 5
    with pytest.raises(tg.OptionError, match="keep_float32 names '9'"):
        tg.compile(model, calls[0], precision="int8", keep_float32=["9"])
    with pytest.raises(tg.OptionError, match="go together"):
        tg.compile(model, calls[0], precision="int8", calibration=calls)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(("shape", "padding"), [((1, 192, 14, 17), 1), ((3, 179, 11, 13), (0, 2))])
def test_winograd_at_ragged_edges_with_an_epilogue(shape, padding):
    layer, x = nn.Conv2d(shape[1], 80, 3, padding=padding), torch.randn(shape)
    rest = torch.randn_like(layer(x))

    def model(x, rest):
        return torch.cat([(layer(x) + rest).relu(), rest], 1)

    engine = tg.compile(model, (x, rest), guard="overflow")
    assert_same(engine(x, rest), model(x, rest))
    assert "winogradoutput" in kernel_kinds(engine)


def test_winograd_serves_every_size_and_survives_a_rebuild(tmp_path):
    layer, auto = nn.Conv2d(192, 48, 3, padding=1), torch.export.Dim.AUTO
    tg.compile(layer, (torch.randn(2, 192, 16, 18),), dynamic_shapes=({0: auto, 2: auto, 3: auto},)).save(
        tmp_path / "a.tg"
    )
    engine = tg.load(tmp_path / "a.tg", trust_code=False, guard="underflow")
    assert "winogradinput" in kernel_kinds(engine)
    for shape in (1, 192, 2, 3), (3, 192, 9, 20):
        assert_same(engine(x := torch.randn(shape)), layer(x))


@pytest.mark.parametrize("deterministic", [False, True])
def test_tuning_picks_among_right_kernels_and_remembers(empty_cache, monkeypatch, deterministic):
    model = nn.Sequential(nn.Conv2d(300, 24, 3, stride=2), nn.Flatten(1, 2), nn.Linear(20, 600), nn.Linear(600, 40))
    x, raced, fastest = torch.randn(1, 300, 41, 41), [], CpuTuner.fastest

    def pick(tuner, programs, threads):
        """Timing decides nothing in a test, so each candidate gets its turn to win."""
        raced.append(fastest(tuner, programs, threads))
        return list(programs)[(turn + len(raced)) % len(programs)]

    monkeypatch.setattr(CpuTuner, "fastest", pick)
    plain = tg.compile(model, (x,))(x)
    for turn in range(0, 6, 2):
        got = tg.compile(model, (x,), tune=True, deterministic=deterministic, threads=1 + turn)(x)
        assert_same(got, plain, 0 if deterministic else 1e-5)
    assert len(raced) == 9
    tg.compile(nn.Sequential(model), (x,), tune=True, deterministic=deterministic, threads=1)
    assert len(raced) == 9


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_large_teams_get_even_shares_and_the_same_bits(precision):
    model = nn.Sequential(
        nn.Conv2d(64, 256, 3, padding=1), nn.Flatten(2), nn.TransformerEncoderLayer(1024, 16, batch_first=True)
    )
    engine = tg.compile(
        model.eval(), (x := torch.randn(1, 64, 32, 32),), precision=precision, deterministic=True, threads=1
    )
    want = engine(x)
    for threads in 3, 8, 33, 64:
        engine.threads = threads
        assert torch.equal(engine(x), want)
    steps = [x for x in engine._core.specializations.runner.program.steps if x.flops > 10**8]
    for threads in 8, 16, 64:
        rounds = np.array([(x.tasks_on(threads) / threads, -(-x.tasks_on(threads) // threads), x.flops) for x in steps])
        # The share of the team's time that has a task, if tasks take equally long.
        assert rounds[:, 2].sum() / (rounds[:, 2] * rounds[:, 1] / rounds[:, 0]).sum() > (0.85 if threads < 64 else 0.6)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("rows", [49, 97, 143, 197])
def test_a_narrow_product_is_shared_out_by_rows(rows):
    model, x = nn.Linear(300, 8), torch.randn(rows, 300)
    engine = tg.compile(lambda x: model(x) + x[:, :8], (x,), strict=True, guard="overflow")
    torch.testing.assert_close(engine(x), model(x) + x[:, :8], atol=1e-5, rtol=1e-5)
    assert max(step.tasks_on(2) for step in engine._core.specializations.runner.program.steps) > rows // 48


def test_the_report_and_the_options_hide_nothing(dynamo, tmp_path):
    model, x = nn.Sequential(nn.Conv1d(32, 32, 3, groups=2), nn.Linear(18, 8)), torch.randn(2, 32, 20)
    engine = tg.compile(model, (x,), precision="int8")
    assert engine.report.float32_layers == ("0",)
    engine.save(tmp_path / "a.tg")
    with pytest.raises(tg.OptionError, match="keeps the precision"):
        tg.load(tmp_path / "a.tg", precision="float32")
    with pytest.warns(tg.TensorglassWarning, match="no product that int8"):
        tg.compile(model[0], (x,), precision="int8")
    with pytest.warns(tg.TensorglassWarning, match="names 'typo'"):
        dynamo(model, options={"precision": "int8", "keep_float32": ["typo"]})(x)


@pytest.mark.parametrize("finish", [lambda y: y.argmax(-1), lambda y: y.masked_fill(torch.arange(900) < 9, -1e9)])
def test_calibration_sees_integers_and_is_not_blinded_by_a_mask(finish):
    layer, x = nn.Linear(32, 900), torch.randn(400, 32)
    engine = tg.compile(lambda x: finish(layer(x)), (x,), precision="int8", calibration=[(x,)], error_budget=1e-5)
    assert len(engine.report.float32_layers) == 1


def test_int8_does_not_overflow_before_the_result_does():
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(4, 32) * 1e36
    assert relative_error(tg.compile(layer, (x,), precision="int8")(x).double(), layer(x).double()) < 0.02


def test_without_winograd_a_nan_stays_in_its_window(tmp_path):
    layer, x = nn.Conv2d(48, 48, 3, padding=1), torch.randn(1, 48, 16, 16)
    x[:, :, 10:] = torch.nan
    tg.compile(layer, (x,), winograd=False).save(tmp_path / "a.tg")
    assert_same(tg.load(tmp_path / "a.tg", trust_code=False)(x), layer(x))


@pytest.mark.parametrize("target", [f"cpu:{isa}" for isa in ISAS])
def test_int4_multiplies_by_the_weights_that_it_stores_and_rounds_better_than_q4_0(target):
    layer, x = nn.Linear(1101, 50), torch.randn(13, 1101)
    layer.weight.normal_()
    x[0], layer.weight[0], layer.weight[1] = 9, -0.5, 0
    dims = ({0: torch.export.Dim("rows")},)
    engine = tg.compile(layer, (x,), dynamic_shapes=dims, precision="int4", target=target, guard="overflow")
    stored = torch.from_numpy(engine._core.specializations.weights["weight"])
    for rows in 1, 3, 13:
        assert relative_error(engine(x[:rows]), F.linear(x[:rows], stored, layer.bias)) < 1e-4
    blocks, ours = (w[2:, :1088].reshape(-1, 32) for w in (layer.weight, stored))
    scale = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    assert relative_error(ours, blocks) < relative_error((blocks / scale).round().clamp(-8, 7) * scale, blocks)
    assert torch.equal(stored[:2], layer.weight[:2]) and max(len(block.unique()) for block in ours) <= 16


def test_int4_keeps_a_nan_to_its_row_or_column():
    layer, x = nn.Linear(64, 4), torch.randn(3, 64)
    x[1, 3] = layer.weight[2, 40] = torch.nan
    assert torch.equal(tg.compile(layer, (x,), precision="int4")(x).isnan(), layer(x).isnan())
