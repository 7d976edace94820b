"""Matmuls by Winograd's inner product: their accuracy, the cases in which they fall back, and when they are chosen."""

import math

import pytest
import torch
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu import backend
from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.codegen import helper_module
from tensorglass.backends.cpu.isa import select_target
from tensorglass.backends.cpu.kernels.paired_microkernel import PairedMicrokernel
from tensorglass.weights import sources

TARGET = "cpu:avx512+fadd"
SIZE = 384
ANY_ROWS = ({0: torch.export.Dim.DYNAMIC},)


def linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def paired(model, x, **options):
    return tg.compile(model, (x,), target=TARGET, **options)


def is_paired(engine):
    return any(kernel.name.startswith("packrows") for kernel in engine.report.kernels)


def assert_as_accurate_as_a_plain_sum(got, x, weight):
    """Hold each result's error to a few roundings of the sum of its own products' magnitudes."""
    error = (got.double() - x.double() @ weight.double().T).abs()
    assert (error <= 1e-6 * (x.double().abs() @ weight.double().abs().T)).all()


@pytest.mark.parametrize(
    ("rows", "k", "columns"),
    [
        (37, 389, 391),
        (1, 770, 256),
        pytest.param(157, 1601, 288, marks=pytest.mark.long),
        pytest.param(14, 96_777, 256, marks=pytest.mark.long),
    ],
)
def test_odd_sizes_match_float64_and_stay_in_bounds(rows, k, columns):
    layer = linear(torch.randn(columns, k) * 0.02)
    x = torch.randn(rows, k).relu() * torch.logspace(-4, 4, rows)[:, None]
    engine = paired(layer, x, guard="overflow")
    assert is_paired(engine)
    assert_as_accurate_as_a_plain_sum(engine(x), x, layer.weight)


@pytest.mark.long
def test_epilogues_and_strided_operands():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.shortcut = nn.Conv2d(SIZE, 400, 1, stride=2)
            self.mix = nn.Linear(400, 400)

        def forward(self, x):
            y = self.shortcut(x).flatten(2).mT
            return torch.cat([self.mix(y).relu() + y, y], -1)

    model, x = Block().eval(), torch.randn(2, SIZE, 7, 5)
    engine = paired(model, x, guard="overflow")
    assert is_paired(engine)
    torch.testing.assert_close(engine(x), model(x))


def test_ordinary_rows_are_paired_and_special_ones_disturb_no_other():
    layer, x = linear(torch.randn(SIZE, SIZE)), torch.randn(21, SIZE)
    layer.weight[3, 7] = 0
    engine = paired(layer, x)
    ordinary = engine(x)
    plain = tg.compile(layer, (x,), target="cpu:avx512")(x)
    assert (ordinary != plain).float().mean(1).min() > 0.5

    x[0, 7], x[1, 7], x[2, -1] = math.nan, math.inf, -math.inf
    x[3, :2] = math.inf
    x[4], x[5] = 0, -0.0
    x[6] *= 1e30
    x[7] *= 1e-30
    x[8, 9] = 1e12
    got, want = engine(x), layer(x)
    torch.testing.assert_close(got[:6], want[:6], equal_nan=True, atol=0, rtol=0)
    assert not got[4:6].signbit().any()
    assert_as_accurate_as_a_plain_sum(got[6:8], x[6:8], layer.weight)
    torch.testing.assert_close(got[8], want[8], atol=1e6, rtol=0)
    assert torch.equal(got[9:], ordinary[9:])


def hard_operands(kind):
    """Make a weight and an input for which a paired sum would lose most of its bits."""
    weight, x = torch.randn(SIZE, SIZE), torch.randn(21, SIZE)
    scales = torch.logspace(-6, 6, SIZE)
    if kind == "features in different units":
        x[:, :4] *= 1e6
        weight[:, :4] *= 1e-6
    elif kind == "columns of different sizes":
        weight *= scales[torch.randperm(SIZE), None]
        weight[17] = 0
    elif kind == "triangular":
        weight = weight.tril()
        x *= scales
    else:
        weight = torch.eye(SIZE)
        x *= scales
    return weight, x


@pytest.mark.parametrize(
    "kind", ["features in different units", "columns of different sizes", "triangular", "identity"]
)
def test_operands_that_would_cancel_are_multiplied_plainly(kind):
    weight, x = hard_operands(kind)
    assert_as_accurate_as_a_plain_sum(paired(linear(weight), x)(x), x, weight)


@pytest.mark.parametrize("factor", [100, 0.01], ids=["in the input", "in the weight"])
def test_two_outliers_in_one_pair_cost_few_bits(factor):
    """Their product is in the accumulator from the first step to the last."""
    weight, x = torch.randn(SIZE, SIZE), torch.randn(21, SIZE)
    x[:, -6:-4] *= factor
    weight[:, -6:-4] /= factor
    want = x.double() @ weight.double().T
    assert (paired(linear(weight), x)(x) - want).abs().max() < 4e-5 * want.std()


def test_sums_of_integers_are_exact():
    weight, x = torch.randint(1, 5000, (SIZE, SIZE)), torch.randint(0, 2, (21, SIZE))
    got = paired(linear(weight.float()), x.float())(x.float())
    assert torch.equal(got, (x @ weight.T).float())


def test_weights_that_are_not_finite_reach_only_their_columns():
    layer, x = linear(torch.randn(SIZE, SIZE)), torch.randn(21, SIZE)
    layer.weight[0, 0], layer.weight[40, 1] = math.inf, math.nan
    x[2] = 0
    torch.testing.assert_close(paired(layer, x)(x), layer(x), equal_nan=True, atol=1e-4, rtol=0)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads():
    layer, x = nn.Linear(800, SIZE).eval(), torch.randn(150, 800)
    engine = paired(layer, x, dynamic_shapes=ANY_ROWS, threads=1)
    want = engine(x)
    for threads, first, end in (3, 0, 150), (1, 5, 6), (2, 17, 30), (8, 100, 143), (2, 9, 9):
        engine.threads = threads
        assert torch.equal(engine(x[first:end]), want[first:end])
    for rows in range(1, 18):
        assert torch.equal(engine(x[30 : 30 + rows]), want[30 : 30 + rows])


@pytest.mark.long
def test_a_weight_that_is_packed_in_parts_gives_the_same_bits(monkeypatch):
    layer, x = linear(torch.randn(300, 800)), torch.randn(5, 800)
    want = paired(layer, x)(x)
    monkeypatch.setattr(sources, "MAX_PART_ELEMENTS", 60_000)
    other_shape = paired(layer, x[:4])  # The cache would give the same program for the same shape.
    assert torch.equal(other_shape(x[:4]), want[:4])


def test_winograd_false_turns_it_off_also_when_a_file_is_compiled_again(tmp_path):
    layer, x = linear(torch.randn(SIZE, SIZE)), torch.randn(21, SIZE)
    engine = paired(layer, x, winograd=False)
    assert not is_paired(engine)
    engine.save(tmp_path / "a.tg")
    assert not is_paired(tg.load(tmp_path / "a.tg", trust_code=False, target=TARGET))


def test_the_microkernel_broadcasts_within_its_arithmetic_and_spills_no_vector():
    text = assembly(helper_module(PairedMicrokernel(), select_target(TARGET).as_built()))
    main_loop = max(text.split(".LBB"), key=lambda block: block.count("vfnmadd"))
    assert main_loop.count("vfmadd") + main_loop.count("vfnmadd") == 64
    assert main_loop.count("{1to16}") == 96
    assert not any("%rsp" in line and "%zmm" in line for line in main_loop.splitlines())


def test_a_model_that_only_has_a_few_rows_is_not_paired(monkeypatch):
    monkeypatch.setattr(backend, "select_target", lambda *_: select_target(TARGET))
    layer = nn.Linear(SIZE, SIZE)
    engines = [tg.compile(layer, (torch.randn(rows, SIZE),)) for rows in (12, 13)]
    engines.append(tg.compile(layer, (torch.randn(2, SIZE),), dynamic_shapes=ANY_ROWS))
    assert [is_paired(engine) for engine in engines] == [False, True, True]


def feed_forward(hidden):
    return nn.Sequential(nn.Linear(SIZE, hidden), nn.ReLU(), nn.Linear(hidden, SIZE)).eval()


def test_a_dead_operand_is_packed_in_place_and_can_still_be_recorded():
    model, x = feed_forward(1601), torch.randn(3, 23, SIZE)
    engine = paired(model, x, threads=1)
    hidden = model[:2](x)
    assert engine.report.arena_bytes < 1.5 * hidden.nbytes
    with engine.record("1") as recording:
        got = engine(x)
    torch.testing.assert_close(got, model(x))
    (iteration,) = recording.drain()
    assert "1" not in iteration.recomputed
    torch.testing.assert_close(torch.as_tensor(iteration["1"]), hidden)


def test_an_operand_is_packed_in_place_after_an_update_of_state():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = nn.Buffer(torch.zeros(4, SIZE))
            self.block = feed_forward(1601)

        def forward(self, x):
            # The scatter's copy of the cache's other rows is dropped from the launches.
            self.cache.index_copy_(0, x[0].argmax()[None] % 4, x[:1])
            return self.block(x + self.cache.sum(0))

    model, x = Cached(), torch.randn(69, SIZE)
    engine = paired(model, x, threads=1)
    assert engine.report.arena_bytes < 1.5 * model.block[0](x).nbytes
    torch.testing.assert_close(engine(x), model(x))


@pytest.mark.long
def test_packing_in_place_changes_no_bit_and_stays_in_bounds():
    model, x = feed_forward(1601), torch.randn(93, SIZE)
    in_place = paired(model, x, dynamic_shapes=ANY_ROWS, guard="overflow", threads=3)
    hidden = paired(model[:2], x)(x)
    want = paired(model[2], hidden)(hidden)  # An input is never overwritten.
    for rows in 1, 11, 14, 93:
        assert torch.equal(in_place(x[:rows]), want[:rows])


@pytest.mark.long
@pytest.mark.parametrize("use", ["later kernel", "output", "fallback", "slice", "loop"])
def test_an_operand_with_another_use_survives_packing(use):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(SIZE, SIZE)

        def forward(self, x):
            y = x.cumsum(-1) / 16
            if use == "fallback":
                return self.layer(torch.linalg.pinv(y).sum().sign() * y)
            if use == "slice":
                return self.layer(y[1:])
            if use == "loop":
                start = (torch.tensor(0), torch.zeros_like(y))
                return torch.while_loop(lambda n, _: n < 3, lambda n, z: (n + 1, self.layer(y + z)), start)[1]
            return self.layer(y) + y if use == "later kernel" else (self.layer(y), y)

    model, x = Block().eval(), torch.randn(70, SIZE)
    engine = paired(model, x)
    assert is_paired(engine)
    torch.testing.assert_close(engine(x), model(x))
