"""What one call has to itself: its record, its arena, and for a program with late sizes its step table."""

import ctypes
from collections.abc import Callable

from tensorglass.ir.sizes import Symbol
from tensorglass.program.abi import CallField
from tensorglass.runtime.lending import AddressRange
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.system.pages import Pages


class CallFrame:
    """The record that native code reads, and the blocks of memory that it points to."""

    def __init__(self, words: int) -> None:
        self.words = (ctypes.c_int64 * words)()
        self.address = ctypes.addressof(self.words)
        self.layout: NativeLayout | None = None
        # By slot: the arena, unless it is the caller's, and each loop variable that grows.
        self.blocks: dict[int, Pages] = {}
        # Is called when native code returns, so that a profile can collect the times of a loop's iteration.
        self.on_return: Callable[[], None] | None = None

    def use_layout(self, layout: NativeLayout, callers_arena: AddressRange | None) -> None:
        """Point the record at a step table and an arena. The frame's own arena grows if it has to."""
        self.layout = None
        words = self.words
        if callers_arena is not None:
            start, end = callers_arena
            words[CallField.ARENA] = start
            words[CallField.ARENA_BYTES] = end - start
        elif CallField.ARENA not in self.blocks or self.blocks[CallField.ARENA].size < layout.arena_bytes:
            self.blocks.pop(CallField.ARENA, None)  # The old arena goes first, so that the two never add up.
            self._attach(CallField.ARENA, Pages(layout.arena_bytes))
        program = layout.program
        self.table = layout.table.copy() if program.late_sizes else layout.table
        words[CallField.TABLE] = self.table.ctypes.data
        words[CallField.THREADS] = layout.threads
        words[CallField.TAPE] = layout.template.tape.ctypes.data
        words[CallField.TAPE_POSITION] = layout.template.section_ends[0]
        # The time that other programs take follows from their shapes, and their layout plans the pauses.
        words[CallField.PAUSABLE] = layout.first_write if program.has_late_work else 0
        self.layout = layout

    def current_layout(self) -> NativeLayout:
        """Give the layout at the late sizes that the call has read so far."""
        assert self.layout is not None
        if not self.layout.program.late_sizes:
            return self.layout
        return NativeLayout(self.layout.template, self.table.copy(), self.layout.sizes)

    def late_sizes(self) -> dict[Symbol, int]:
        """Give the value of each late size, which is zero until the call has read it."""
        assert self.layout is not None
        words = self.layout.template.symbol_words
        return {symbol: int(self.table[words[symbol]]) for symbol in self.layout.program.late_sizes}

    def grow(self, slot: int, size: int) -> None:
        """Move the contents of the block in `slot` to a new one of `size` bytes."""
        block = Pages(size)
        if old := self.blocks.get(slot):
            old.move_to(block)
        self._attach(slot, block)

    def bytes_besides(self, slot: int) -> int:
        """Count the bytes of all the blocks but one, the caller's arena among them."""
        return sum(self.words[other - 1] for other in {CallField.ARENA, *self.blocks} - {slot})

    def free_blocks(self) -> None:
        for slot in self.blocks:
            self.words[slot - 1] = 0
        self.blocks.clear()

    def _attach(self, slot: int, block: Pages) -> None:
        self.blocks[slot] = block
        self.words[slot] = block.address
        self.words[slot - 1] = block.size
