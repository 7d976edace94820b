"""The memory of a rank's KV cache and recurrent states, and the names by which the engine takes it."""

import math
import re
from collections.abc import Mapping

from tensorglass.errors import OptionError
from tensorglass.ir.paging import PAGE
from tensorglass.ir.types import DType
from tensorglass.system.pages import Pages
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.kv_cache import CacheLayout, CacheMemory, PageKind
from tensorglass.tasks.generation.ranks import Array, Ranks

# Each new shape costs the engine a new table of steps, so lengths that grow slowly are padded to at least this.
MIN_BUCKET = 128


def bucket(length: int) -> int:
    """Round `length` up to a power of two that is at least `MIN_BUCKET`."""
    return max(MIN_BUCKET, 1 << (length - 1).bit_length())


def cache_input(role: str, group: int) -> str:
    """Name the engine's input that is the `table`, `keys`, `values` or `states` of one group of layers."""
    return f"{role}_{group}" if group else role


def is_cache_array(name: str) -> bool:
    """Tell whether the engine's input of this name holds keys, values or states, which a call updates."""
    return re.fullmatch(r"(keys|values|states)(_\d+)?", name) is not None


def is_cache_input(name: str) -> bool:
    """Tell whether the engine's input of this name is such an array or a page table."""
    return is_cache_array(name) or name.startswith("table")


class CacheArrays:
    """Reserves the arrays that hold the pages and the states. Their first axis runs over pages, and then over layers.

    Each is address space for the whole budget. The system backs it with memory as pages are first written, and
    `CacheMemory` keeps the sum of that within the budget.
    """

    def __init__(
        self,
        description: Description,
        row_shapes: Mapping[str, list[int]],
        dtypes: Mapping[str, DType],
        ranks: Ranks,
        cache_bytes: int,
    ) -> None:
        # For each pool, the last of which is the states': its arrays on this rank, and the rows of a page in each.
        self._rows: list[dict[str, int]] = [
            {cache_input(role, group): layers for role in ("keys", "values") if layers}
            for group, (_, layers) in enumerate(description.cache_groups)
        ]
        self._rows.append({cache_input("states", n): count for n, count in enumerate(description.states) if count})
        self._page_bytes = {
            name: count * math.prod(row_shapes[name]) * dtypes[name].size
            for rows in self._rows
            for name, count in rows.items()
        }
        # All ranks must schedule alike, so each goes by the largest pages and the smallest budget.
        sizes = [-ranks.minimum(-sum(self._page_bytes[name] for name in rows)) for rows in self._rows]
        windows = [window or None for window, _ in description.cache_groups]
        self.layout = CacheLayout(ranks.minimum(cache_bytes), tuple(map(PageKind, sizes, windows)), sizes[-1])
        _check_budget(self.layout)

        self._memory: dict[str, Pages] = {}
        self._arrays: dict[str, Array] = {}
        for rows, size in zip(self._rows, sizes, strict=True):
            for name in rows:
                memory = self._memory[name] = Pages(self._page_bytes[name] * (self.layout.budget // size))
                self._arrays[name] = memory.bytes.view(dtypes[name].numpy).reshape(-1, *row_shapes[name])

    def inputs(self, memory: CacheMemory) -> dict[str, Array]:
        """Give the part of each array that covers the pages allocated so far, after any discards and copies."""
        inputs = {}
        for pool, rows in zip(memory.all_pools, self._rows, strict=True):
            for name, count in rows.items():
                for page in pool.to_discard:
                    self._memory[name].discard(page * self._page_bytes[name], self._page_bytes[name])
                array = inputs[name] = self._arrays[name][: bucket(pool.touched) * count]
                for page, copy in pool.to_copy:
                    array[copy * count : (copy + 1) * count] = array[page * count : (page + 1) * count]
            pool.to_discard.clear()
            pool.to_copy.clear()
        return inputs


def _check_budget(layout: CacheLayout) -> None:
    if layout.max_length:
        return
    parts = []
    if layout.kinds:
        parts.append(f"one page of {PAGE} tokens takes {layout.page_bytes:,}")
    if layout.state_bytes:
        parts.append(f"a request's recurrent state takes {2 * layout.state_bytes:,} while it is updated")
    raise OptionError(f"cache_bytes is {layout.budget:,}, and {' and '.join(parts)}.")
