"""Lowers `as_strided` and its relatives, which address the storage under a tensor and not the tensor's elements."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.lowerings import Lowering
from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, Shape, flatten, identity
from tensorglass.ir.operators import Input, Leaf, Scatter
from tensorglass.ir.pointwise import Bitcast
from tensorglass.ir.sizes import Size, maximum, typical

# The operators that read a tensor's storage.
STORAGE_READERS = ("aten.as_strided.default", "aten.as_strided_copy.default", "aten.as_strided_scatter.default")


class Storages:
    """A map from each traced storage to its base tensor, from which the storage's contents can be rebuilt.

    In a functional graph, the first tensor to appear in a storage is the one that fills it.
    """

    def __init__(self, g: Lowering, symbols: Symbols) -> None:
        self.g = g
        self.symbols = symbols
        self._bases: dict[int, tuple[Tensor, Node]] = {}
        # The inputs whose layout a call must check.
        self.inputs_read: set[str] = set()

    def register(self, fake: Any, node: Node) -> None:
        """Make `fake`, whose value is `node`, the base of its storage, unless that already has one."""
        self._bases.setdefault(fake.untyped_storage()._cdata, (fake, node))

    def forget(self, nodes: Sequence[Node]) -> None:
        """Drop the bases that are among `nodes`, which have been removed from the graph."""
        dropped = set(nodes)
        if dropped:
            self._bases = {key: (fake, node) for key, (fake, node) in self._bases.items() if node not in dropped}

    def as_strided(self, fake: Tensor, x: Node, arguments: Sequence[Any]) -> Node:
        """Lower one of the `STORAGE_READERS` on `x`, which was traced as `fake`.

        `arguments` are a shape, strides and an offset. For `as_strided_scatter`, the values to write come first.
        """
        g = self.g
        *written, shape, strides, offset = arguments
        shape = tuple(shape)
        start = self.symbols.size(fake.storage_offset()) if offset is None else offset
        index = _strided_index(shape, strides, start)
        end = 1 + (offset or 0) + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        storage = self._flat_storage(fake, x, end)
        if not written:
            return g.view(storage, shape, index)
        values = g.broadcast(g.cast(written[0], x.dtype), shape)
        updated = g.add(Scatter(index, (), wraps=False), storage, values)
        return g.view(updated, x.shape, self._storage_index(fake, x.shape))

    def _storage_index(self, fake: Tensor, shape: Shape) -> Index:
        """Return the position of each element of `fake` in its storage."""
        strides = [self.symbols.size(stride) for stride in fake.stride()]
        return _strided_index(shape, strides, self.symbols.size(fake.storage_offset()))

    def _flat_storage(self, fake: Tensor, x: Node, end: Size) -> Node:
        """Build the storage under `x` as a 1-D node of its dtype.

        If the base tensor leaves gaps, they are zeros, and the node has at least `end` elements.
        """
        g = self.g
        base_fake, base = self._bases.get(fake.untyped_storage()._cdata, (fake, x))
        if base.dtype.size != x.dtype.size:
            raise CaptureError(f"{g.sources[0]} reads a storage as a type of another width. Clone the tensor first.")
        if isinstance(base.op, Input):
            self.inputs_read.add(base.op.name)
        order = sorted(range(base.rank), key=lambda axis: -typical(self.symbols.size(base_fake.stride(axis))))
        length = self.symbols.size(base_fake.untyped_storage().nbytes()) // base.dtype.size
        (offset,) = self._storage_index(base_fake, base.shape)
        if length == base.type.count and offset == _dense_offset(base.shape, order):
            storage = g.reshape(g.permute(base, order), (length,))
        elif isinstance(base.op, Leaf) and not isinstance(base.op, Input):
            raise CaptureError(f"{g.sources[0]} reads around '{base.op.name}', a view of a larger tensor. Clone it.")
        else:
            zeros = g.full((maximum(length, end),), 0, base.dtype)
            storage = g.add(Scatter((offset,), (), wraps=False), zeros, base)
        return storage if base.dtype is x.dtype else g.add(Bitcast(x.dtype), storage)


def _dense_offset(shape: Shape, order: Sequence[int]) -> Size:
    """Return each element's offset in a tensor with no gaps, whose axes lie in `order` from the outermost."""
    index = identity(shape)
    return flatten([index[axis] for axis in order], [shape[axis] for axis in order])


def _strided_index(shape: Shape, strides: Sequence[Size], start: Size) -> Index:
    """Return the 1-D index of each element of a tensor with these strides and this offset."""
    return (start + sum(position * stride for position, stride in zip(identity(shape), strides, strict=True)),)
