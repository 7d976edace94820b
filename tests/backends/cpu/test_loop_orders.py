"""Reductions, copies and scans over every layout, at sizes that reach their tiled, swept and split forms."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same, check, kernel_kinds, long_except, with_specials
from torch.export import Dim

import tensorglass as tg
from tensorglass.backends.cpu import codegen
from tensorglass.ir.sizes import substitute, typical
from tensorglass.program.program import THREADS
from tensorglass.schedule.kernels import LoopKernel
from tensorglass.schedule.terms import Load

LONG_ROW = (1 << 18) + 4321


@pytest.fixture
def emitted(monkeypatch, empty_cache):
    """The kernels that are compiled during the test, each with its LLVM IR."""
    found = []
    emit = codegen.kernel_module

    def record(kernel, *arguments):
        result = emit(kernel, *arguments)
        found.append((kernel, result.module.text()))
        return result

    monkeypatch.setattr(codegen, "kernel_module", record)
    return found


def gathers(emitted):
    return [kernel for kernel, text in emitted if "masked.gather" in text]


def task_counts(engine, threads):
    steps = engine._core.specializations.runner.program.steps
    return [typical(substitute(step.tasks, {THREADS: threads})) for step in steps]


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order, so one element that is missed or taken twice shows."""
    return torch.randint(-3, 4, shape).to(dtype)


def all_dynamic(*tensors):
    return tuple(dict.fromkeys(range(x.dim()), Dim.AUTO) for x in tensors)


DTYPES = [torch.float32, torch.bool, torch.bfloat16, torch.int64]


@pytest.mark.parametrize("dtype", long_except(DTYPES, torch.float32))
def test_transposes_are_tiled(dtype, each_isa, emitted):
    x = (torch.randn(3, 141, 150) * 2).long().to(dtype)
    check(lambda x: (x.mT.contiguous(), x.permute(2, 0, 1).flatten()), x, tolerance=0, guard="overflow", threads=1)
    assert all(kernel.transposed for kernel, _ in emitted)
    assert not gathers(emitted)


def test_mixed_layouts_and_norms_of_transposed_rows(emitted):
    def mixed(x, y):
        return x + x.t() * y.t(), F.layer_norm(x + y.t(), x.shape[1:]), (x * y.t()).sum()

    check(mixed, whole_numbers(261, 261), whole_numbers(261, 261), threads=1)
    assert not gathers(emitted)


def test_small_strides_are_shuffled_and_stay_in_bounds(each_isa, emitted):
    def strided(x):
        return x[1::2] + x[:96].flip(0), x[2::3] * x[3::4].sum(), x.view(-1, 3).sum(1)

    for guard in ("overflow", "underflow"):
        check(strided, whole_numbers(192), tolerance=0, guard=guard, threads=1)
    assert not gathers(emitted)


@pytest.mark.parametrize("dynamic", long_except([False, True], False))
def test_long_pieces_of_a_row_are_loaded_without_masks(dynamic, emitted):
    def pieces(x, y):
        return torch.cat([x, y * 2, x], 1), F.pad(x, (3, 70, 1, 0), value=5), y.roll(77)

    x, y = whole_numbers(9, 131), whole_numbers(9, 300)
    options = {"dynamic_shapes": all_dynamic(x, y)} if dynamic else {}
    check(pieces, x, y, tolerance=0, guard="overflow", threads=1, **options)
    for kernel, text in emitted:  # Each load is masked only in the partial vector at a piece's end.
        assert text.count('call <16 x float> @"llvm.masked.load') <= sum(isinstance(t, Load) for t in kernel.store.body)


def test_pieces_of_a_row_beside_a_load_with_a_pattern():
    x, y = whole_numbers(3, 131), whole_numbers(3, 1, 131)
    check(lambda x, y: torch.cat([x, x], 1) + y.mT.expand(3, 131, 2).flatten(1).flip(1), x, y, tolerance=0)


def test_padding_between_short_rows_leaves_long_columns(emitted):
    check(lambda x: F.pad(x, (0, 0, 2, 5, 1, 1)), whole_numbers(2, 6, 90, 3), tolerance=0, guard="underflow", threads=1)
    assert [kernel.column.extent for kernel, _ in emitted] == [97 * 3]


def test_reductions_over_axes_that_are_not_adjacent_in_memory(emitted):
    def reductions(x):
        y = x.permute(2, 0, 1)
        return y.sum(), y.amax((0, 2)), x[..., 3:].sum((1, 2)), (x * x[0, 0]).sum(), y.argmax(), y.sum(2)

    check(reductions, whole_numbers(5, 70, 67), tolerance=0, threads=1)
    assert not gathers(emitted)


def test_column_reductions_have_the_same_bits_swept_or_not():
    def reductions(x):
        return x.var(0), x.argmin(0)

    x = with_specials(torch.randn(301, 450), nan, inf)
    wide = check(reductions, x, guard="overflow")
    narrow = tg.compile(reductions, (x[:, :20].clone(),))
    assert_same(narrow(x[:, :20]), tuple(y[:20] for y in wide(x)), tolerance=0)


@pytest.mark.parametrize("shape", long_except([(LONG_ROW,), (4200, 70), (2, 4200, 3)], (LONG_ROW,), (4200, 70)))
def test_long_reductions_are_split_at_fixed_places(shape, emitted):
    axis = shape.index(max(shape))
    x = whole_numbers(*shape)
    check(lambda x: (x.sum(axis), x.exp().amax(axis)), x, tolerance=1e-6, guard="overflow", threads=1)
    assert sum(isinstance(kernel, LoopKernel) for kernel, _ in emitted) == 4

    x = torch.randn(shape)
    alone, shared = (tg.compile(lambda x: x.sum(axis), (x,), threads=threads)(x) for threads in (1, 5))
    assert torch.equal(alone, shared)


@pytest.mark.parametrize("function", [lambda x: F.layer_norm(x, [768]), lambda x: x.relu(), lambda x: x.t().sum()])
def test_the_grain_follows_the_thread_count(function):
    engine = tg.compile(function, (torch.randn(512, 768),))
    assert max(task_counts(engine, threads=2)) <= 48
    assert max(task_counts(engine, threads=64)) >= 64


def test_long_products_do_not_drift():
    x = torch.randn(LONG_ROW) * 1e-4 + 1
    assert_same(tg.compile(torch.prod, (x,))(x), x.double().prod().float(), tolerance=1e-6)


def test_long_sums_do_not_drift():
    x = torch.full((4200, 70), 0.1)
    for got, count in zip(tg.compile(lambda x: (x.sum(), x.sum(0)), (x,))(x), (x.numel(), len(x)), strict=True):
        torch.testing.assert_close(got, torch.full_like(got, 0.1 * count), rtol=3e-7, atol=0)


@pytest.mark.long
def test_dynamic_shapes_take_the_same_forms(emitted):
    def everything(x):
        return x.t().sum(), x.sum(0), x.flatten().sum(), x.t() * 2 + x.sum(0)[:, None], x.cumsum(0), x.t().flatten()

    x = whole_numbers(4200, 70)
    engine = tg.compile(everything, (x,), dynamic_shapes=all_dynamic(x), strict=True, guard="overflow", threads=1)
    assert not gathers(emitted)
    for shape in [(4200, 70), (2, 2), (512, 16), (513, 2100), (9000, 3)]:
        x = whole_numbers(*shape)
        assert_same(engine(x), everything(x), tolerance=0)


def test_short_dynamic_rows_share_tasks_and_may_turn_out_long():
    def short_rows(x):
        return x * x[0], x.t().flatten(), x.cumsum(1)

    x = whole_numbers(3000, 3)
    engine = tg.compile(short_rows, (x,), dynamic_shapes=all_dynamic(x), strict=True, guard="overflow", threads=1)
    assert max(task_counts(engine, threads=2)) < 100
    for shape in [(3000, 3), (50, 2), (33, 41)]:
        x = whole_numbers(*shape)
        assert_same(engine(x), short_rows(x), tolerance=0)


@pytest.mark.parametrize("channels_last", long_except([False, True], False))
def test_group_norm_stores_no_centred_copy(channels_last):
    norm = torch.nn.GroupNorm(4, 32)
    x = torch.randn(2, 40, 40, 32) if channels_last else torch.randn(2, 32, 40, 40)

    def model(x):
        return norm(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).half() if channels_last else norm(x).half()

    assert check(model, x, tolerance=2e-3, threads=1).report.arena_bytes < x.nbytes // 4


def test_matrix_vector_products_need_no_microkernel():
    head = torch.nn.Linear(150, 1)

    def products(a, v):
        return a @ v, v @ a, v @ a.t(), v @ v, v[:, None] @ v[None], head(a)

    v = whole_numbers(150)
    engine = check(products, whole_numbers(150, 150), v)
    assert set(kernel_kinds(engine)) == {"loop"}
    assert torch.equal(engine(torch.ones(150, 150), v)[4].signbit(), (v[:, None] * v + 0).signbit())


def test_one_row_by_merged_16_bit_weights_keeps_the_microkernel():
    q, k = (torch.nn.Linear(128, 128).bfloat16() for _ in range(2))
    engine = check(lambda x: q(x) + k(x), torch.randn(1, 128).bfloat16(), tolerance=2e-2)
    assert "matmul" in kernel_kinds(engine)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", long_except([torch.float32, torch.float64], torch.float32))
def test_scans_along_either_axis(axis, dtype, tmp_path):
    def scans(x):
        return x.cumsum(axis), (x / 8 + 1).cumprod(axis), x.logcumsumexp(axis), (x > 0).cumsum(axis)

    x = with_specials(torch.randn(37, 45, dtype=dtype), nan, inf, -inf)
    x[:2, :2] = -inf
    engine = check(scans, x, guard="overflow")
    assert kernel_kinds(engine) == ["scan"] * 4
    engine.save(tmp_path / "scans.tg")
    assert_same(tg.load(tmp_path / "scans.tg")(x), engine(x), tolerance=0)


@pytest.mark.parametrize("axis", long_except([0, 1], 1))
def test_running_extremes_take_the_last_of_equals(axis, each_isa):
    x = with_specials(whole_numbers(21, 53).clamp(max=0) * torch.randn(21, 53).sign(), nan, nan, nan)
    x = x.where(x.isnan() | (x == 0), -x.abs())
    x[0, 0] = x[1, 20] = 1  # Whole vectors then fall short of the maximum.
    got = tg.compile(lambda x: tuple(x.cummax(axis)), (x,), strict=True)(x)
    want = x.cummax(axis)
    assert_same(got, tuple(want), tolerance=0)
    assert torch.equal(got[0].nan_to_num().signbit(), want.values.nan_to_num().signbit())


def test_looked_up_rows_are_reduced_along_their_length(emitted):
    table = torch.randn(50, 37)
    check(lambda table, a, b: (table[a] * table[b]).sum(-1), table, torch.randint(50, (99,)), torch.randint(50, (99,)))
    assert emitted and not gathers(emitted)


def test_a_scatter_has_tasks_only_for_rows_that_cannot_collide():
    operands = (torch.randn(300, 300), torch.randint(300, (300, 300)), torch.randn(300, 300))
    along_rows = check(lambda table, indices, values: table.scatter_add(1, indices, values), *operands)
    across_rows = check(lambda table, indices, values: table.scatter_add(0, indices, values), *operands)
    assert task_counts(along_rows, 4)[-1] >= 4
    assert task_counts(across_rows, 4)[-1] == 1
