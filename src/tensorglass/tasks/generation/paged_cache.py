"""One group of layers' KV cache as a step sees it: writes each token's key and value to its page, and attends."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorglass.ir.paging import PAGE, SCALE_FEATURES
from tensorglass.tasks.generation.cache_encoding import encode_entries
from tensorglass.tasks.generation.paged_attention import paged_attention


def empty_kv_cache(rows: int, kv_shape: tuple[int, int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Allocate zeroed keys and values. A row is one page of one layer."""
    heads, key_features, value_features = kv_shape
    if dtype is torch.int8:
        key_features += SCALE_FEATURES
    keys = torch.zeros(rows, heads, key_features, PAGE, dtype=dtype)
    values = torch.zeros(rows, heads, PAGE, value_features, dtype=dtype)
    return keys, values


@dataclass
class PagedCache:
    """The operands that `ir.paging.PagedAttention` describes. Each write replaces `keys` and `values`."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    starts: Tensor
    table: Tensor

    def __post_init__(self) -> None:
        self._pages = self.table[self.starts + self.positions // PAGE]
        self._slots = self.positions % PAGE

    def write(self, layer: Tensor, k: Tensor, v: Tensor) -> None:
        """Store a layer's keys and values, which are `[token, head, feature]`."""
        k, v = encode_entries(k, v, self.keys.dtype)
        self.keys = torch.ops.aten.index_put(self.keys, [self._pages + layer, None, None, self._slots], k)
        self.values = torch.ops.aten.index_put(self.values, [self._pages + layer, None, self._slots], v)

    def attend(self, layer: Tensor, q: Tensor, scale: float, window: int | None, **modifiers: Any) -> Tensor:
        """Compute the attention of `q[token, head, feature]` over a layer's cache."""
        operands = (q, self.keys, self.values, self.positions, self.starts, self.table, layer)
        output: Tensor = paged_attention(*operands, scale, window, **modifiers)
        return output
