"""Attention skips the keys that its mask hides, and still gives eager's results."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorglass as tg

KEYS = 310  # Three blocks, the last a partial one.


class MaskedAttention(nn.Module):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)


def attention_operands(queries):
    return torch.randn(2, 2, queries, 20), torch.randn(2, 2, KEYS, 20), torch.randn(2, 2, KEYS, 24)


def check_masks(engine, operands, masks):
    for mask in masks:
        torch.testing.assert_close(engine(*operands, mask), MaskedAttention()(*operands, mask), equal_nan=True)


@pytest.mark.parametrize("target", [None, pytest.param("cpu:generic", marks=pytest.mark.long)])
def test_masks_by_query_that_hide_runs_of_keys(target):
    operands = attention_operands(queries=101)
    distance = torch.arange(KEYS) - 3 * torch.arange(101)[:, None]
    window = distance.abs() < 20
    one_pair = torch.zeros_like(window)
    one_pair[100, 200] = True
    engine = tg.compile(MaskedAttention(), (*operands, window), target=target, guard="overflow")
    check_masks(engine, operands, [window, distance <= 0, distance > 150, ~window, one_pair, window & False])


def test_tiles_that_share_a_task_skip_different_blocks():
    q, k, v = torch.randn(1, 24, 101, 8), *torch.randn(2, 1, 24, KEYS, 8)
    blocks = torch.arange(KEYS) // 144 == torch.arange(101)[:, None] // 48
    engine = tg.compile(MaskedAttention(), (q, k, v, blocks), guard="overflow")
    check_masks(engine, (q, k, v), [blocks, blocks.flip(0), ~blocks])

    want = engine(q, k, v, blocks)
    k[:, :, 144:288] = 3e38
    assert torch.equal(engine(q, k, v, blocks)[:, :, :48], want[:, :, :48])


def test_padding_is_skipped_unless_its_keys_or_values_are_not_finite():
    q, k, v = attention_operands(queries=9)
    positions = torch.arange(KEYS)
    padding = torch.stack([positions < 100, positions >= 290]).view(2, 1, 1, KEYS)
    engine = tg.compile(MaskedAttention(), (q, k, v, padding), guard="overflow")
    want = engine(q, k, v, padding)
    check_masks(engine, (q, k, v), [padding, ~padding])

    # Only a key that is never multiplied can be this large without overflowing its score.
    huge = k.clone()
    huge[0, :, 100:144] = 3e38
    assert torch.equal(engine(q, huge, v, padding), want)

    k[0, 0, 120, 19] = math.nan
    v[1, 1, 150, 23] = math.inf
    assert engine(q, k, v, padding).isnan().any()
    check_masks(engine, (q, k, v), [padding])
