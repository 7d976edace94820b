"""Guard mode: runs the production kernels one at a time, on copies of their buffers that lie against guard pages."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tensorglass.errors import StrayAccess
from tensorglass.memory.guards import GuardedMemory
from tensorglass.program.abi import WORD, CallField, TrapField
from tensorglass.program.program import HostStep, KernelStep, Storage
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.native.executable import CallFrame, NativeExecutable
from tensorglass.runtime.stepping import Observer, SteppedCall
from tensorglass.system.faults import ADDRESS_IN_SIGINFO, handling_faults
from tensorglass.system.locks import Lock

# Signal handlers belong to the whole process, so guarded steps take turns.
_turn = Lock()
_trap = (ctypes.c_int64 * TrapField.WORDS)()
_trap[TrapField.ADDRESS_IN_SIGINFO] = ADDRESS_IN_SIGINFO


def _old_action(signal: int) -> int:
    return ctypes.addressof(_trap) + (TrapField.OLD_ACTIONS + signal * TrapField.ACTION_WORDS) * WORD


class GuardedCall(SteppedCall):
    """Nothing of the caller's is written unless every step stays within its buffers."""

    def __init__(
        self,
        executable: NativeExecutable,
        host: Host | None,
        real: CallFrame,
        real_layout: Layout,
        arguments: Sequence[Any],
        guard: str,
    ) -> None:
        buffers, layout = executable.program.buffers, executable.layout(real_layout.sizes, 1, apart=True)
        self._sizes = [layout.evaluate(buffer.type.nbytes) for buffer in buffers]
        dtypes = [buffer.type.dtype.numpy for buffer in buffers]
        self._memory = GuardedMemory(
            [(size, x.itemsize, x) for size, x in zip(self._sizes, dtypes, strict=True)], guard
        )
        self._copies = [self._memory.address + offset for offset in self._memory.offsets]
        self._originals = [
            real.words[slot] + at for slot, at in zip(real_layout.slots, real_layout.offsets, strict=True)
        ]
        for n, buffer in enumerate(buffers):
            if buffer.storage in (Storage.INPUT, Storage.WEIGHT, Storage.STATE):
                ctypes.memmove(self._copies[n], self._originals[n], self._sizes[n])
        super().__init__(executable, host, executable.begin(layout, 0, 0, self._copies, arena=0), layout, arguments)
        self.frame.words[CallField.TRACE] = real.words[CallField.TRACE]

    def run(self, observers: Sequence[Observer] = ()) -> dict[int, Any]:
        objects, program = super().run(observers), self.program
        for n in {step.buffers[0] for step in program.steps if isinstance(step, KernelStep)} - program.arena.keys():
            ctypes.memmove(self._originals[n], self._copies[n], self._sizes[n])
        return objects

    def run_host(self, step: HostStep) -> Any:
        value, result = super().run_host(step), step.buffers[0]
        if step.function is None:
            ctypes.memmove(self._copies[result], self.address(result), self._sizes[result])
            self.frame.words[self.layout.slots[result]] = self._copies[result]
        return value

    def run_native(self, first: int, end: int) -> int:
        team, frame = self.executable.pool, self.frame
        frame.words[CallField.FIRST], frame.words[CallField.END] = first, first + 1
        with _turn.held, handling_faults(team.on_fault, _old_action):
            stopped: int = team.trapped_run(frame.address, ctypes.addressof(_trap))
            address = _trap[TrapField.ADDRESS]
        if stopped < 0:
            raise self._stray_access(first, address)
        if frame.words[CallField.FAULT]:
            raise self.executable.failure(frame, stopped)
        return stopped

    def retire(self, first: int, end: int) -> None:
        for n, (_, last) in self.program.arena.items():
            if first < last <= end:
                self._memory.poison(n)

    def _stray_access(self, number: int, address: int) -> StrayAccess:
        step, sizes = self.program.steps[number], self._sizes
        assert isinstance(step, KernelStep)
        n, place = self._memory.nearest(address, [*step.buffers, *step.scratch])
        buffer = self.program.buffers[n]
        side = f"{-place} bytes before the start" if place < 0 else f"{place - sizes[n]} bytes past the end"
        return StrayAccess(
            f"Kernel {step.symbol}, at step {number}, touched memory {side} of the {buffer.storage.value} buffer "
            f"'{'/'.join([buffer.name, *buffer.key])}', which is {buffer.type} in {sizes[n]} bytes. It computes:\n"
            + "".join(f"  {source}\n" for source in step.sources)
            + "This is a fault in Tensorglass. Putting these operators in `deny` avoids it."
        )
