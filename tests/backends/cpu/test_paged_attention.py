import pytest
import torch
from support.helpers import assert_same

import tensorglass as tg
from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.cache_encoding import encode_entries
from tensorglass.tasks.generation.paged_attention import bias_table, paged_attention

KV_HEADS = 2
# The longest passes the point where the stripes of keys come round to the first partition again.
LENGTHS = (2400, 300, 3)
LONG = pytest.mark.long


class Attend(torch.nn.Module):
    def __init__(self, heads, window=None, softcap=None, has_sinks=False, has_slopes=False, bias_distances=0):
        super().__init__()
        self.modifiers = (window, softcap)
        self.sinks = torch.nn.Parameter(torch.randn(heads) * 3) if has_sinks else None
        self.slopes = torch.nn.Parameter(torch.rand(heads) / 20) if has_slopes else None
        self.biases = torch.nn.Parameter(bias_table(torch.randn(heads, bias_distances))) if bias_distances else None

    def forward(self, q, positions, starts, keys, values, table, layer):
        return paged_attention(
            q, keys, values, positions, starts, table, layer, 0.3, *self.modifiers, self.sinks, self.slopes, self.biases
        )


def scattered_cache(features, value_features, dtype):
    """Give each sequence's start, and a cache whose pages are shuffled and whose unused slots hold rubbish."""
    counts = [-(-length // PAGE) for length in LENGTHS]
    starts = [sum(counts[:n]) for n in range(len(counts))]
    table = torch.randperm(sum(counts))
    k, v = (torch.randn(len(table) + 1, PAGE, KV_HEADS, size) for size in (features, value_features))
    for start, count, length in zip(starts, counts, LENGTHS, strict=True):
        last_page = table[start + count - 1] + 1
        for x in k, v:
            x[last_page, (length - 1) % PAGE + 1 :] = torch.nan
    k, v = encode_entries(k, v, dtype)
    return starts, (k.permute(0, 2, 3, 1).contiguous(), v.transpose(1, 2).contiguous(), table, torch.tensor(1))


@pytest.mark.parametrize(
    ("target", "dtype", "group", "features", "value_features", "modifiers"),
    [
        ("cpu:avx512", torch.float16, 3, 64, 64, {}),
        ("cpu:avx2", torch.int8, 7, 20, 36, {"window": 290, "softcap": 2.0, "has_sinks": True, "has_slopes": True}),
        ("cpu:avx512", torch.float32, 1, 16, 16, {"bias_distances": 37}),
        pytest.param("cpu:avx2", torch.int8, 2, 20, 20, {"bias_distances": 130, "has_sinks": True}, marks=LONG),
        pytest.param("cpu:neon", torch.float32, 1, 8, 8, {"bias_distances": 1}, marks=LONG),
        pytest.param("cpu:avx512", torch.int8, 1, 24, 84, {"has_sinks": True}, marks=LONG),
        pytest.param("cpu:avx512", torch.float32, 50, 16, 16, {"window": 5}, marks=LONG),
        pytest.param("cpu:avx2", torch.float16, 1, 128, 128, {"has_slopes": True}, marks=LONG),
        pytest.param("cpu:neon", torch.float16, 6, 32, 18, {"softcap": 5.0}, marks=LONG),
        pytest.param("cpu:generic", torch.float16, 2, 10, 10, {"window": 70}, marks=LONG),
    ],
)
@torch.no_grad()
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(target, dtype, group, features, value_features, modifiers):
    torch.manual_seed(0)
    sequence_starts, cache = scattered_cache(features, value_features, dtype)
    chunks = [range(max(length - 60, 0), length) for length in LENGTHS]
    positions = torch.tensor([position for chunk in chunks for position in chunk])
    starts = torch.tensor([start for start, chunk in zip(sequence_starts, chunks, strict=True) for _ in chunk])
    batch = (torch.randn(len(positions), KV_HEADS * group, features), positions, starts)
    model = Attend(KV_HEADS * group, **modifiers)
    tokens = {0: torch.export.Dim("tokens", min=1)}
    options = {"dynamic_shapes": [tokens] * 3 + [None] * 4, "target": target, "strict": True}
    engine = tg.compile(model, (*batch, *cache), guard="overflow", **options)
    whole = engine(*batch, *cache)
    assert_same(whole, model(*batch, *cache), 1e-5)

    threaded = tg.compile(model, (*batch, *cache), threads=3, **options)
    for rows in (slice(None), slice(59, 60), slice(75, 76), slice(55, 64), slice(13, 100), slice(118, None)):
        assert torch.equal(threaded(*(x[rows] for x in batch), *cache), whole[rows])
