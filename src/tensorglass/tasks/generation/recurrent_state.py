"""Gives a model's recurrent and convolutional layers their states, in a step that has each token as a sequence.

Such a layer then takes its own path for decoding one token, and asks Transformers' cache for its state. `StateCache`
stands in for that cache. A convolution's state is its last inputs, so all tokens get theirs at once. A recurrent state
depends on the token before, which `token_loops.py` turns into a loop.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from tensorglass.tasks.generation.token_loops import state_after_chunk, state_before_token


class StateKey(NamedTuple):
    """How a model's code names one of its states to Transformers' cache."""

    layer_idx: int
    state_idx: int
    is_convolution: bool


class StatePlace(NamedTuple):
    """Where one state is stored: in the row `slot * rows_per_slot + row` of the step's input called `array`."""

    array: str
    row: Tensor
    rows_per_slot: int


class StateCache(transformers.Cache):  # type: ignore[misc]
    """A stand-in for Transformers' cache, which reads each chunk's states from one slot and writes them to another.

    Keys and values pass through it, since paged attention stores them.

    Args:
        arrays: The arrays of states, by name. Each write replaces one.
        shapes: The shape of each of the model's states.
        places: Where those of this pipeline stage are stored.
        chunk_of: The number of each token's chunk.
        chunks: For each chunk: its first token, its last, the slot to read or -1 for zeros, and the slot to write.
    """

    def __init__(
        self,
        arrays: dict[str, Tensor],
        shapes: Mapping[StateKey, tuple[int, ...]],
        places: Mapping[StateKey, StatePlace],
        chunk_of: Tensor,
        chunks: Tensor,
    ) -> None:
        super().__init__(layers=[])
        self.arrays = arrays
        self._shapes = shapes
        self._places = places
        self._chunk_of = chunk_of
        self._first_tokens, self._last_tokens, self._old_slots, self._new_slots = chunks.unbind(1)
        self._read: dict[StateKey, Tensor] = {}

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def is_recording_past(self, layer_idx: int) -> bool:
        """Make a convolution pass its input to `update_conv_state`, and not change its state in place."""
        return True

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        """Give a placeholder, from which a layer learns only that it has a state."""
        return self._placeholder(StateKey(layer_idx, state_idx, is_convolution=True)).mT

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        """Take the inputs `[token, channel, 1]`, and put before each, on the last axis, those that precede it."""
        key = StateKey(layer_idx, state_idx, is_convolution=True)
        length = self._shapes[key][0]
        if key not in self._places:
            return conv_states.expand(-1, -1, length + 1)
        # The rows of this table are all chunks' earlier inputs, and then the new ones.
        earlier = self._load(key).flatten(0, 1)
        table = torch.cat([earlier, conv_states[..., 0]])
        distances = torch.arange(length, -1, -1)
        offsets = _row_numbers(self._chunk_of) - self._first_tokens[self._chunk_of]
        in_chunk = offsets[:, None] - distances
        new_rows = earlier.shape[0] + self._first_tokens[self._chunk_of][:, None] + in_chunk
        earlier_rows = (self._chunk_of[:, None] + 1) * length + in_chunk
        rows = torch.where(in_chunk >= 0, new_rows, earlier_rows)
        self._store(key, table[rows[self._last_tokens, 1:]])
        return table[rows].mT

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        key = StateKey(layer_idx, state_idx, is_convolution=False)
        if key not in self._places:
            return self._placeholder(key).clone()
        if key not in self._read:
            self._read[key] = state_before_token(self._load(key), self._chunk_of)
        return self._read[key].clone()  # The layer may change it in place.

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        key = StateKey(layer_idx, state_idx, is_convolution=False)
        if key in self._places:
            self._store(key, state_after_chunk(self._read[key], recurrent_states, self._last_tokens))
        return recurrent_states

    def _placeholder(self, key: StateKey) -> Tensor:
        return torch.zeros(()).expand(self._chunk_of.shape[0], *self._shapes[key])

    def _load(self, key: StateKey) -> Tensor:
        """Read the state with which each chunk starts."""
        array, row, rows_per_slot = self._places[key]
        stored = self.arrays[array][self._old_slots.clamp(min=0) * rows_per_slot + row]
        has_state = (self._old_slots >= 0).view(-1, *[1] * len(self._shapes[key]))
        return torch.where(has_state, stored, 0)

    def _store(self, key: StateKey, states: Tensor) -> None:
        array, row, rows_per_slot = self._places[key]
        rows = self._new_slots * rows_per_slot + row
        self.arrays[array] = torch.ops.aten.index_put(self.arrays[array], [rows], states)


def _row_numbers(x: Tensor) -> Tensor:
    """Number a vector's elements from 0. An `arange` over the tokens would be taken for the model's own count."""
    return torch.ones_like(x).cumsum(0) - 1
