"""Reads weights a part at a time, so that compiling never needs more of a model in memory than it is packing."""

import abc
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import ViewOp

# A model's weights and its initial state, by name. A mapping may make each array only when it is asked for.
Weights = Mapping[str, NDArray[Any]]
# A rectangular part of a tensor: a start and an exclusive end for each axis. The empty box is the whole tensor.
Box = tuple[tuple[int, int], ...]
# A weight's name, and a part of that weight.
WeightPart = tuple[str, Box]

# The most elements that are widened, unpacked or quantized at once. That is 32 MiB in float32, and enough for all
# threads.
MAX_PART_ELEMENTS = 1 << 23


class WeightSource(Weights):
    """Weights that take time and memory to produce, and of which a part costs less than the whole."""

    @abc.abstractmethod
    def part(self, name: str, box: Box) -> NDArray[Any]:
        """Read a part of a weight. A float32 weight that is stored in 16 bits may come in that type."""


def read_part(weights: Weights, name: str, box: Box) -> NDArray[Any]:
    """Read a part of a weight from any mapping, as `WeightSource.part` does."""
    if isinstance(weights, WeightSource):
        return weights.part(name, box)
    return weights[name][slices_of(box)] if box else weights[name]


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, end) for start, end in box)


def view_of_box(view: ViewOp, box: Box) -> ViewOp:
    """Make the view that gives only the part `box` of `view`."""
    shape = tuple(end - start for start, end in box)
    index = tuple(position + start for position, (start, _) in zip(identity(shape), box, strict=True))
    return ViewOp(view.source_index(index), shape)


def boxes_covering(shape: Sequence[int]) -> Iterator[Box]:
    """Cut a tensor into parts of at most `MAX_PART_ELEMENTS`, along as few of its first axes as that takes."""
    rows, *rest = shape
    step = MAX_PART_ELEMENTS // max(1, math.prod(rest))
    if not step:
        yield from (((row, row + 1), *box) for row in range(rows) for box in boxes_covering(rest))
        return
    for start in range(0, rows, step):
        yield (start, min(start + step, rows)), *((0, extent) for extent in rest)


class OverlaidWeights(WeightSource):
    """The weights of several mappings as one. A name is looked up in each in turn."""

    def __init__(self, *layers: Weights) -> None:
        self._layers = layers

    def _holder(self, name: str) -> Weights:
        return next((layer for layer in self._layers if name in layer), {})

    def part(self, name: str, box: Box) -> NDArray[Any]:
        return read_part(self._holder(name), name, box)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._holder(name)[name]

    def __contains__(self, name: object) -> bool:
        return any(name in layer for layer in self._layers)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for layer in self._layers for name in layer))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class ShardedWeights(OverlaidWeights):
    """A model's weights. `part` also takes the names in `shards`, which are the parts that one rank holds."""

    def __init__(self, whole: Weights) -> None:
        self.shards: dict[str, WeightPart] = {}
        super().__init__(whole)

    def part(self, name: str, box: Box) -> NDArray[Any]:
        if name not in self.shards:
            return super().part(name, box)
        original, shard = self.shards[name]
        if box:
            shard = tuple((first + start, first + end) for (first, _), (start, end) in zip(shard, box, strict=True))
        return super().part(original, shard)
