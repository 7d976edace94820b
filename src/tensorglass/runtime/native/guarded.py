"""Guard mode: runs the production kernels one at a time, on copies of their buffers that lie against guard pages."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tensorglass.errors import StrayAccess
from tensorglass.ir.types import DType
from tensorglass.memory.guards import GuardedMemory
from tensorglass.program.abi import WORD, CallField, TrapField
from tensorglass.program.program import KernelStep, SizeStep, Storage
from tensorglass.runtime.native.step_table import NativeLayout
from tensorglass.runtime.native.stepping import NativeCall
from tensorglass.runtime.stepping import Observer
from tensorglass.system.faults import ADDRESS_IN_SIGINFO, handling_faults
from tensorglass.system.locks import Lock
from tensorglass.system.signals import deferring_signals

# Signal handlers belong to the whole process, so guarded steps take turns.
_turn = Lock()
_trap = (ctypes.c_int64 * TrapField.WORDS)()
_trap[TrapField.ADDRESS_IN_SIGINFO] = ADDRESS_IN_SIGINFO


def _old_action(signal: int) -> int:
    """Give the address at which the trap's record keeps a signal's previous handler."""
    return ctypes.addressof(_trap) + (TrapField.OLD_ACTIONS + signal * TrapField.ACTION_WORDS) * WORD


class GuardedCall(NativeCall):
    """Runs in place of the call `real`. Nothing of the caller's is written unless every step stays in its buffers."""

    def __init__(self, real: NativeCall, guard: str) -> None:
        executable = real.executable
        buffers = real.program.buffers
        layout = executable.layout(real.layout.sizes, 1, separate_buffers=True)
        self._guard = guard
        self._allocate(layout)
        self._originals = [real.address(n) for n in range(len(buffers))]
        for n, buffer in enumerate(buffers):
            if buffer.storage in (Storage.INPUT, Storage.WEIGHT, Storage.STATE):
                ctypes.memmove(self._copies[n], self._originals[n], self._sizes[n])
        frame = executable.begin(layout, 0, 0, self._copies, arena=(0, 0))
        frame.words[CallField.TRACE] = real.frame.words[CallField.TRACE]
        super().__init__(executable, frame, layout, real.host, real.arguments)

    def _allocate(self, layout: NativeLayout) -> None:
        """Make a guarded copy of each buffer, at its size in `layout`."""
        buffers = layout.program.buffers
        self._sizes = [max(layout.evaluate(buffer.type.nbytes), 0) for buffer in buffers]
        dtypes = [buffer.type.dtype.numpy for buffer in buffers]
        slots = [(size, dtype.itemsize, dtype) for size, dtype in zip(self._sizes, dtypes, strict=True)]
        self._memory = GuardedMemory(slots, self._guard)
        self._copies = [self._memory.address + offset for offset in self._memory.offsets]

    def _resize(self) -> None:
        """Move every buffer to a copy of the size that it has now that a late size is known."""
        old_memory = self._memory
        old_sizes = self._sizes
        self.layout = self.frame.current_layout()
        self._allocate(self.layout)
        for n, buffer in enumerate(self.program.buffers):
            if buffer.storage is not Storage.GROWING:
                kept = min(old_sizes[n], self._sizes[n])
                ctypes.memmove(self._copies[n], old_memory.address + old_memory.offsets[n], kept)
                self.frame.words[self.layout.slots[n]] = self._copies[n]

    def run(self, observers: Sequence[Observer] = ()) -> dict[int, Any]:
        objects = super().run(observers)
        written = {step.buffers[0] for step in self.program.steps if isinstance(step, KernelStep)}
        with deferring_signals():
            for n in written:
                if self.program.buffers[n].storage not in (Storage.ARENA, Storage.GROWING):
                    ctypes.memmove(self._originals[n], self._copies[n], self._sizes[n])
        return objects

    def adopt(self, buffer: int, tensor: Any, name: str, dtype: DType) -> Any:
        tensor = super().adopt(buffer, tensor, name, dtype)
        if tuple(tensor.shape) == self.shape(buffer):  # Otherwise the step loop refuses it.
            ctypes.memmove(self._copies[buffer], self.address(buffer), self._sizes[buffer])
            self.frame.words[self.layout.slots[buffer]] = self._copies[buffer]
        return tensor

    def run_kernels(self, first: int, end: int) -> int:
        pool = self.executable.pool
        self.frame.words[CallField.FIRST] = first
        self.frame.words[CallField.END] = first + 1
        with _turn.held, handling_faults(pool.on_fault, _old_action):
            stopped: int = pool.trapped_run(self.frame.address, ctypes.addressof(_trap))
            address = _trap[TrapField.ADDRESS]
        if stopped < 0:
            raise self._stray_access(first, address)
        if self.frame.words[CallField.FAULT]:
            self.executable.handle_fault(self.frame, stopped)
            return self.run_kernels(first, end)
        if isinstance(self.program.steps[first], SizeStep):
            self._resize()
        return stopped

    def retire(self, first: int, end: int) -> None:
        """Fill each buffer that has just died with NaN, so that a kernel that reads it late gives itself away."""
        for n, (_, last) in self.program.arena.items():
            if first < last <= end and n not in self.program.outputs:
                self._memory.poison(n)

    def _stray_access(self, number: int, address: int) -> StrayAccess:
        """Make the error for a fault at `address`, which names the nearest of the step's buffers."""
        step = self.program.steps[number]
        assert isinstance(step, KernelStep)
        n, place = self._memory.nearest(address, [*step.buffers, *step.scratch])
        buffer = self.program.buffers[n]
        size = self._sizes[n]
        side = f"{-place} bytes before the start" if place < 0 else f"{place - size} bytes past the end"
        return StrayAccess(
            f"Kernel {step.symbol}, at step {number}, touched memory {side} of the {buffer.storage.value} buffer "
            f"'{'/'.join([buffer.name, *buffer.key])}', which is {buffer.type} in {size} bytes. It computes:\n"
            + "".join(f"  {source}\n" for source in step.sources)
            + "This is a fault in Tensorglass. Putting these operators in `deny` avoids it."
        )
