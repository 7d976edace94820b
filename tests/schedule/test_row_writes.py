"""A loop of writes to parts of a tensor costs time and code for those parts, and not for the whole tensor."""

import pytest
import torch
from support.helpers import assert_same, check, long_except
from support.plan_checker import check_engine

import tensorglass as tg

ROWS = 12


def by_rows(x):
    y = torch.zeros_like(x)
    for i in range(1, ROWS):
        y[i] = y[i - 1] * 0.5 + x[i]
    return y


def within_rows(x):
    y = x * 2
    for i in range(2, ROWS):
        y[1, i, ::2] += y[1, i - 1, 1::2] - y[0, i - 2, ::2]
    return y


def swapping_columns(x):
    y = x + 1
    total = 0
    for i in range(ROWS - 1):
        old = y[:, i].clone()
        y[:, i] = y[:, i + 1]
        y[:, i + 1] = old
        total = total + old
    return y, total


def by_indices(x):
    y = x + 1
    order = x[:, 0, 0].argsort()
    for i in range(1, ROWS):
        y[2, order[i : i + 1]] = y[order[i - 1 : i], 3] * 0.5
    return y


@pytest.mark.parametrize(
    "model", long_except([by_rows, within_rows, swapping_columns, by_indices], by_rows, within_rows)
)
def test_the_tensor_is_never_copied_and_the_rows_share_their_code(model):
    x = torch.randn(ROWS, ROWS, 32)
    engine = check(model, x)
    check_engine(engine)
    assert engine.report.arena_bytes < x.nbytes
    assert len({kernel.name for kernel in engine.report.kernels}) < ROWS


def test_a_write_to_one_element_of_a_row_does_not_copy_the_row():
    def model(x, y):
        x = x * 2
        x[1, 2, 3] = y
        return x

    assert len(check(model, torch.randn(3, 4, 5, 6), torch.randn(6)).report.kernels) == 2


def test_a_scatter_through_a_reshape_writes_the_output_itself():
    engine = check(torch.put, torch.randn(5, 7), torch.tensor([34, -35, 8]), torch.randn(3))
    assert engine.report.arena_bytes == 0


@pytest.mark.parametrize("dim", long_except([0, 1, 2], 1))
def test_threads_keep_the_order_of_a_scatters_repeated_indices(dim):
    def model(table, indices, values):
        return table.scatter(dim, indices, values), table.index_add(dim, indices[0, 0], values)

    operands = (torch.randn(48, 48, 48), torch.randint(3, (48, 48, 48)), torch.randn(48, 48, 48))
    got = tg.compile(model, operands, threads=4)(*operands)
    assert_same(got, tg.compile(model, operands, threads=1)(*operands), 0)
    assert_same(got, model(*operands), 1e-4)
