"""Sorting, selection by rank, searching and embedding bags, at sizes that reach each path of their kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_same, check, kernel_kinds, long_except, with_specials
from torch.export import Dim

import tensorglass as tg

SPECIALS = (math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42)
# Around the ends of a vector and of a short run, and long enough for three digits.
LENGTHS = (2, 15, 16, 17, 32, 33, 100, 257, 1000, 20_001)
INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def hard_rows(length, dtype):
    """Rows that are random, full of ties, in order, periodic, constant, and spread over the type's whole range."""
    ramp = torch.arange(length)
    rows = [torch.randn(length) * 40, torch.randint(3, (length,)), ramp, -ramp, ramp % 16, torch.ones(length)]
    rows = [row.to(dtype if dtype.is_floating_point else torch.int64).to(dtype) for row in rows]
    bits = torch.randint(256, (length * dtype.itemsize,), dtype=torch.uint8)
    if dtype is not torch.bool:
        rows.append(bits.view(dtype))
    if dtype is torch.int64:  # Each digit splits off only a few keys.
        rows.append(with_specials(1 << ramp % 63, -(2**63), 2**63 - 1))
    if dtype.is_floating_point:
        rows.append(with_specials(torch.randn(length).to(dtype), *SPECIALS[:length]))
    return torch.stack(rows)


def assert_ranks_are_a_stable_sort(dtype, **options):
    def model(x):
        length = x.shape[1]
        ranks = (x.topk(1), x.topk(length // 40 + 1, largest=False), x.topk(length // 2), x.kthvalue(length // 3 + 1))
        return [indices for _, indices in (x.sort(stable=True), *ranks)]

    example = (hard_rows(100, dtype),)
    engine = tg.compile(model, example, dynamic_shapes=({1: Dim.AUTO},), strict=True, **options)
    for length in LENGTHS:
        x = hard_rows(length, dtype)
        up, down = x.argsort(stable=True), x.argsort(stable=True, descending=True)
        want = [up, down[:, :1], up[:, : length // 40 + 1], down[:, : length // 2], up[:, length // 3]]
        assert_same(engine(x), want)


def test_every_range_of_ranks_is_that_of_a_stable_sort(each_isa):
    assert_ranks_are_a_stable_sort(torch.float32)


@pytest.mark.long
@pytest.mark.parametrize("guard", ["overflow", "underflow"])
def test_64_bit_keys_stay_within_their_buffers(each_isa, guard):
    assert_ranks_are_a_stable_sort(torch.int64, guard=guard)


@pytest.mark.parametrize(
    "dtype", long_except([torch.int64, torch.float64, torch.bfloat16, torch.int32, torch.uint8], torch.int64), ids=str
)
def test_sorts_and_medians_of_other_types_and_axes(dtype):
    def model(x):
        return *x.sort(dim=0, stable=True), *x.median(0), x.nanmedian(0).values, x.median(), x.nanmedian()

    check(model, hard_rows(5000, dtype).T.contiguous(), tolerance=0, guard="overflow")


def test_threads_share_the_ranks_of_a_long_row():
    x = torch.randint(5000, (70_001,))
    engine = tg.compile(lambda x: x.argsort(stable=True), (x,), threads=3)
    assert_same(engine(x), x.argsort(stable=True))


def test_a_median_is_the_first_nan_unless_it_skips_them():
    x = torch.randn(4, 301)
    x[1, [200, 7]] = math.nan
    x[2] = math.nan
    x[3, 1:] = math.nan
    check(lambda x: (*x.median(1), x.nanmedian(1).values, x.nanmedian(), x[:0].median()), x, tolerance=0)


@pytest.mark.parametrize("interpolation", long_except(INTERPOLATIONS, "linear"))
def test_quantiles(interpolation):
    def model(x, q):
        few = x.nanquantile(q[:3], 1, keepdim=True, interpolation=interpolation)
        many = x.quantile(q, 0, interpolation=interpolation)
        single = x[:1, 0].quantile(q[2], 0, interpolation=interpolation)
        return few, many, single, x.nanquantile(0.3, interpolation=interpolation)

    x = with_specials(torch.randn(70, 41, 2), *[math.nan] * 9)
    x[3, :, 0] = math.nan
    engine = check(model, x, torch.tensor([0, 1, 0.37, 0.5, 0.99]))
    with pytest.raises(tg.IndexOutOfRange, match="quantile"):
        engine(x, torch.tensor([0, 1, 1.5, 0.5, 0.99]))


def test_searches_halve_as_eager_does(each_isa):
    def model(rows, x):
        edges = rows[0]
        return torch.searchsorted(rows, x), torch.bucketize(x.T, edges, right=True), torch.searchsorted(edges, 1)

    rows = with_specials(torch.randn(3, 77).round(decimals=1), *SPECIALS * 3).sort().values
    check(model, rows, with_specials(torch.randn(3, 301).round(decimals=1), *SPECIALS), guard="overflow")


@pytest.mark.parametrize("dtype", long_except([torch.float32, torch.int64], torch.float32), ids=str)
def test_isin_searches_many_members(dtype):
    def numbers(*shape):
        x = torch.randint(-500, 500, shape).to(dtype)
        return with_specials(x, *SPECIALS * 40) if dtype.is_floating_point and x.numel() > 300 else x

    example = (numbers(3, 200), numbers(400))
    engine = tg.compile(torch.isin, example, dynamic_shapes=(None, {0: Dim.AUTO}), strict=True)
    assert "search" in kernel_kinds(engine)
    for count in (400, 2, 1000):
        x, members = numbers(3, 200), numbers(count)
        assert_same(engine(x, members), (x[..., None] == members).any(-1))


def test_true_positions_in_whole_blocks_and_after_them(each_isa):
    engine = tg.compile(torch.nonzero, (torch.rand(9) > 0.5,), dynamic_shapes=({0: Dim.AUTO},), guard="overflow")
    assert "compaction" in kernel_kinds(engine)
    for length, share in ((5, 0.5), (64, 1), (64, 0), (1000, 0.01), (1001, 0.9)):
        mask = torch.rand(length) < share
        assert_same(engine(mask), mask.nonzero())


@pytest.mark.parametrize("mask_shape", long_except([(2, 5, 1), (2, 5, 3), (5, 3), (2, 1, 1), ()], (2, 5, 1)), ids=str)
def test_masked_scatter_takes_as_much_of_its_source_as_it_needs(mask_shape):
    x, mask = torch.randn(2, 5, 3), torch.rand(mask_shape) < 0.7
    mask.view(-1)[-1] = True
    check(torch.masked_scatter, x, mask, torch.randn(8, 4).T)
    sizes = (None, None, {0: Dim("length")})
    engine = tg.compile(torch.masked_scatter, (x, mask, torch.randn(31)), dynamic_shapes=sizes, strict=True)
    source = torch.randn(mask.expand_as(x).sum())
    assert_same(engine(x, mask, source), x.masked_scatter(mask, source))
    assert_same(engine(x, torch.zeros_like(mask), source[:1]), x)
    with pytest.raises(tg.IndexOutOfRange):
        engine(x, mask, source[1:])


def bags_of_each_mode(table, indices, offsets, weights):
    bags = [F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=-2) for mode in ("sum", "mean", "max")]
    weighted = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
    closed = F.embedding_bag(indices[:40], table, offsets, include_last_offset=True)
    return *bags, weighted, closed, F.embedding_bag(indices.view(5, -1), table, mode="max")


def bag_operands(width, dtype=torch.float32):
    indices = torch.randint(9, (50,))
    indices[3:5] = 7  # The third bag has nothing but padding.
    table = with_specials(torch.randn(9, width), math.nan, math.inf).to(dtype)
    return table, indices, torch.tensor([0, 0, 3, 5, 6, 40]), torch.randn(50).to(dtype)


@pytest.mark.parametrize("width", long_except([1, 16, 150], 150))
def test_embedding_bags_in_every_mode(each_isa, width):
    engine = check(bags_of_each_mode, *bag_operands(width), guard="overflow")
    assert kernel_kinds(engine).count("embeddingbag") == 6


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_embedding_bags_of_a_dynamic_width(dtype):
    def model(table, indices, offsets):
        return torch.ops.aten._embedding_bag(table, indices, offsets, False, 1)[0]  # F.embedding_bag fixes the width.

    sizes = ({1: Dim("width", min=2)}, None, None)
    engine = tg.compile(model, bag_operands(20, dtype)[:3], dynamic_shapes=sizes, strict=True)
    for width in (3, 128, 200):
        table, *operands, _ = bag_operands(width, dtype)
        torch.testing.assert_close(engine(table, *operands), model(table.double(), *operands).to(dtype), equal_nan=True)


@pytest.mark.parametrize(("mode", "padding"), [("max", None), ("mean", 1), ("sum", 1)])
def test_a_dynamic_number_of_bags_compiles_though_eager_crashes_on_none(mode, padding):
    model = torch.nn.EmbeddingBag(10, 40, mode=mode, padding_idx=padding).requires_grad_(False)
    example = (torch.randint(10, (20,)), torch.tensor([0, 4, 9]))
    engine = tg.compile(model, example, dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}), strict=True)
    indices, offsets = torch.randint(10, (7,)), torch.tensor([0, 4])
    assert_same(engine(indices, offsets), model(indices, offsets))
    assert_same(engine(indices[:0], offsets * 0), torch.zeros(2, 40))
    assert engine(indices[:0], offsets[:0]).shape == (0, 40)


def test_a_bag_with_a_bad_index_or_offset_fails_the_call():
    indices, offsets = torch.arange(4), torch.tensor([0, 2, 3])
    engine = check(torch.nn.EmbeddingBag(4, 3).requires_grad_(False), indices, offsets)
    for bad in ([1, 2, 3], [0, 3, 2], [0, 2, 5], [0, -1, 2]):
        with pytest.raises(tg.IndexOutOfRange):
            engine(indices, torch.tensor(bad))
    for shift in (1, -1):
        with pytest.raises(tg.IndexOutOfRange):
            engine(indices + shift, offsets)


def test_searches_and_bags_survive_saving(tmp_path):
    def model(table, indices):
        return F.embedding_bag(indices, table, padding_idx=1), torch.bucketize(table, indices[0].sort().values)

    operands = (torch.randn(5, 3), torch.randint(5, (2, 4)))
    tg.compile(model, operands, strict=True).save(tmp_path / "model.tg")
    assert_same(tg.load(tmp_path / "model.tg", target="cpu:generic")(*operands), model(*operands))
