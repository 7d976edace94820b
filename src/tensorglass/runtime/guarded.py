"""Guard mode: runs the production kernels one at a time, on copies of their buffers that lie against guard pages."""

import ctypes
from collections.abc import Sequence
from typing import Any

from tensorglass.errors import StrayAccess
from tensorglass.memory.guards import GuardedMemory
from tensorglass.program.abi import WORD, Call, Trap
from tensorglass.program.program import HostStep, KernelStep, Storage
from tensorglass.runtime.executable import Executable, Frame
from tensorglass.runtime.host import HostedRun
from tensorglass.runtime.layout import Layout
from tensorglass.system.faults import ADDRESS_IN_SIGINFO, handling_faults
from tensorglass.system.locks import Lock

# Signal handlers belong to the whole process, so guarded steps take turns.
_turn = Lock()
_trap = (ctypes.c_int64 * Trap.WORDS)()
_trap[Trap.ADDRESS_IN_SIGINFO] = ADDRESS_IN_SIGINFO


def _old_action(signal: int) -> int:
    return ctypes.addressof(_trap) + (Trap.OLD_ACTIONS + signal * Trap.ACTION_WORDS) * WORD


class GuardedRun:
    def __init__(self, executable: Executable, guard: str, hosted: HostedRun | None) -> None:
        self.executable, self.program, self.guard, self.hosted = executable, executable.program, guard, hosted

    def __call__(self, real: Frame, real_layout: Layout, arguments: Sequence[Any]) -> dict[int, Any]:
        """As `HostedRun`. Nothing of the caller's is written unless every step stays within its buffers."""
        program, layout = self.program, self.executable.layout(real_layout.sizes, 1, apart=True)
        sizes = [layout.evaluate(buffer.type.nbytes) for buffer in program.buffers]
        dtypes = [buffer.type.dtype.numpy for buffer in program.buffers]
        memory = GuardedMemory(
            [(size, dtype.itemsize, dtype) for size, dtype in zip(sizes, dtypes, strict=True)], self.guard
        )
        copies = [memory.address + offset for offset in memory.offsets]
        originals = [
            real.words[slot] + offset for slot, offset in zip(real_layout.slots, real_layout.offsets, strict=True)
        ]
        for n, buffer in enumerate(program.buffers):
            if buffer.storage in (Storage.INPUT, Storage.WEIGHT, Storage.STATE):
                ctypes.memmove(copies[n], originals[n], sizes[n])
        frame = self.executable.begin(layout, 0, 0, copies, arena=0)
        objects: dict[int, Any] = {}
        number = 0
        while number < len(program.steps):
            step, before = program.steps[number], number
            if isinstance(step, HostStep):
                assert self.hosted is not None
                objects[result := step.buffers[0]] = self.hosted.run_step(step, frame, layout, objects, arguments)
                if step.function is None:
                    ctypes.memmove(copies[result], frame.words[layout.slots[result]], sizes[result])
                    frame.words[layout.slots[result]] = copies[result]
                number += 1
            else:
                number = self._run_trapped(frame, number, memory, sizes)
            for n, (_, end) in program.arena.items():
                if before < end <= number:
                    memory.poison(n)
        for n in {step.buffers[0] for step in program.steps if isinstance(step, KernelStep)} - program.arena.keys():
            ctypes.memmove(originals[n], copies[n], sizes[n])
        return objects

    def _run_trapped(self, frame: Frame, number: int, memory: GuardedMemory, sizes: list[int]) -> int:
        team = self.executable.team
        frame.words[Call.FIRST], frame.words[Call.END] = number, number + 1
        with _turn.held, handling_faults(team.on_fault, _old_action):
            stopped: int = team.trapped_run(frame.address, ctypes.addressof(_trap))
            address = _trap[Trap.ADDRESS]
        if stopped < 0:
            raise self._stray_access(number, address, memory, sizes)
        if frame.words[Call.FAULT]:
            raise self.executable.failure(frame, stopped)
        return stopped

    def _stray_access(self, number: int, address: int, memory: GuardedMemory, sizes: list[int]) -> StrayAccess:
        step = self.program.steps[number]
        assert isinstance(step, KernelStep)
        n, place = memory.nearest(address, [*step.buffers, *step.scratch])
        buffer = self.program.buffers[n]
        side = f"{-place} bytes before the start" if place < 0 else f"{place - sizes[n]} bytes past the end"
        return StrayAccess(
            f"Kernel {step.symbol}, at step {number}, touched memory {side} of the {buffer.storage.value} buffer "
            f"'{'/'.join([buffer.name, *buffer.key])}', which is {buffer.type} in {sizes[n]} bytes. It computes:\n"
            + "".join(f"  {source}\n" for source in step.sources)
            + "This is a fault in Tensorglass. Putting these operators in `deny` avoids it."
        )
