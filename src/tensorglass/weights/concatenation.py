"""A concatenation of tensors that is not carried out, such as a checkpoint's experts. This needs PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Concatenation:
    """Tensors that stand end to end along `axis`. Its methods are `Tensor`'s, for axes that are not negative."""

    pieces: "tuple[Stored, ...]"
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.pieces[0].shape)
        shape[self.axis] = sum(piece.shape[self.axis] for piece in self.pieces)
        return tuple(shape)

    def narrow(self, axis: int, start: int, length: int) -> "Stored":
        if axis != self.axis:
            return Concatenation(tuple(piece.narrow(axis, start, length) for piece in self.pieces), self.axis)
        reached = []
        for piece in self.pieces:
            first = max(start, 0)
            end = min(start + length, piece.shape[axis])
            if first < end:
                reached.append(piece.narrow(axis, first, end - first))
            start -= piece.shape[axis]
        if len(reached) > 1:
            return Concatenation(tuple(reached), axis)
        return reached[0] if reached else self.pieces[0].narrow(axis, 0, 0)

    def select(self, axis: int, position: int) -> "Stored":
        if axis == self.axis:
            return self.narrow(axis, position, 1).select(axis, 0)
        pieces = tuple(piece.select(axis, position) for piece in self.pieces)
        return Concatenation(pieces, self.axis - 1 if axis < self.axis else self.axis)

    def unsqueeze(self, axis: int) -> "Stored":
        pieces = tuple(piece.unsqueeze(axis) for piece in self.pieces)
        return Concatenation(pieces, self.axis + 1 if axis <= self.axis else self.axis)

    def permute(self, order: tuple[int, ...]) -> "Stored":
        return Concatenation(tuple(piece.permute(order) for piece in self.pieces), order.index(self.axis))


Stored = Tensor | Concatenation


def joined(stored: Stored) -> Tensor:
    """Carry out a concatenation, in a type that holds all its pieces exactly. A tensor is returned as it is."""
    if isinstance(stored, Tensor):
        return stored
    return torch.cat([joined(piece) for piece in stored.pieces], stored.axis)


def tensors_in(stored: Stored) -> list[Tensor]:
    """List the tensors that hold the elements."""
    if isinstance(stored, Tensor):
        return [stored]
    return [tensor for piece in stored.pieces for tensor in tensors_in(piece)]
