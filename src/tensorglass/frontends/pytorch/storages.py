"""The memory under traced tensors, for `as_strided`, which reads a storage and not a tensor."""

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

READERS = ("aten.as_strided.default", "aten.as_strided_copy.default", "aten.as_strided_scatter.default")


class Storages:
    """In a functional graph, the first tensor to appear in a storage is the one that fills it."""

    def __init__(self, g: Lowering, symbols: Symbols) -> None:
        self.g, self.symbols = g, symbols
        self._owners: dict[int, tuple[Tensor, Node]] = {}
        # The inputs whose layout a call must check.
        self.inputs_read: set[str] = set()

    def note(self, fake: Any, node: Node) -> None:
        self._owners.setdefault(fake.untyped_storage()._cdata, (fake, node))

    def forget(self, nodes: Sequence[Node]) -> None:
        dropped = set(nodes)
        if dropped:
            self._owners = {key: owner for key, owner in self._owners.items() if owner[1] not in dropped}

    def as_strided(self, fake: Tensor, x: Node, arguments: Sequence[Any]) -> Node:
        """`arguments` are a shape, strides and an offset, after the values to write there if there are any."""
        g, (*written, shape, strides, offset) = self.g, arguments
        index = _offsets(tuple(shape), strides, self.symbols.size(fake.storage_offset()) if offset is None else offset)
        end = 1 + (offset or 0) + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        memory = self._memory(fake, x, end)
        if not written:
            return g.view(memory, tuple(shape), index)
        values = g.broadcast(g.cast(written[0], x.dtype), tuple(shape))
        return g.view(g.add(Scatter(index, (), wraps=False), memory, values), x.shape, self._index(fake, x.shape))

    def _index(self, fake: Tensor, shape: Shape) -> Index:
        return _offsets(shape, [*map(self.symbols.size, fake.stride())], self.symbols.size(fake.storage_offset()))

    def _memory(self, fake: Tensor, x: Node, end: Size) -> Node:
        g, (owner, node) = self.g, self._owners.get(fake.untyped_storage()._cdata, (fake, x))
        if node.dtype.size != x.dtype.size:
            raise CaptureError(f"{g.sources[0]} reads a storage as a type of another width. Clone the tensor first.")
        if isinstance(node.op, Input):
            self.inputs_read.add(node.op.name)
        order = sorted(range(node.rank), key=lambda axis: -typical(self.symbols.size(owner.stride(axis))))
        length = self.symbols.size(owner.untyped_storage().nbytes()) // node.dtype.size
        (offset,), loops = self._index(owner, node.shape), identity(node.shape)
        if length == node.type.count and offset == flatten(
            *([sizes[n] for n in order] for sizes in (loops, node.shape))
        ):
            memory = g.reshape(g.permute(node, order), (length,))
        elif isinstance(node.op, Leaf) and not isinstance(node.op, Input):
            raise CaptureError(f"{g.sources[0]} reads around '{node.op.name}', a view of a larger tensor. Clone it.")
        else:
            memory = g.add(Scatter((offset,), (), wraps=False), g.full((maximum(length, end),), 0, node.dtype), node)
        return memory if node.dtype is x.dtype else g.add(Bitcast(x.dtype), memory)


def _offsets(shape: Shape, strides: Sequence[Size], start: Size) -> Index:
    return (start + sum(position * stride for position, stride in zip(identity(shape), strides, strict=True)),)
