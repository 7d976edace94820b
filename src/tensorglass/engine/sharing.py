"""Links an instance against a `WeightStore`, so that it shares its weights with other instances."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorglass.engine.compiled import CompiledModel
from tensorglass.engine.instance import Instance, make_runner
from tensorglass.ir.sizes import typical
from tensorglass.program.locations import weight_locations
from tensorglass.program.program import Buffer, CompiledPrograms, Program, Storage
from tensorglass.system.pages import Pages
from tensorglass.weights.shared import Buffers, Spans, WeightStore, gathered
from tensorglass.weights.sources import Weights
from tensorglass.weights.store import Block, StoredTensors


class SharingInstance(Instance):
    """An instance whose weights lie in a store, in blocks that other instances read too.

    Kernels find a weight at an offset from one base address. So, as a linker would, this relocates the program that
    the runner gets: each offset becomes the distance from that base to the store's copy. `program` stays as compiled.
    """

    def __init__(self, alone: Instance, store: WeightStore | Buffers) -> None:
        """Take the place of `alone`, which the caller should then drop, so that its own block is freed.

        In place of a store, the caller may give the memory of each of the program's buffers.
        """
        program = alone.program
        spans = weight_spans(program)
        buffers = store.add(alone.weight_block(), spans) if isinstance(store, WeightStore) else store
        if {offset: buffer.size for offset, buffer in buffers.items()} != spans:
            raise ValueError("the weights' buffers are not those of the program")
        base = min((buffer.ctypes.data - offset for offset, buffer in buffers.items()), default=alone.weight_address)
        offsets = {offset: buffer.ctypes.data - base for offset, buffer in buffers.items()}
        runner = alone.runner
        is_relocated = any(old != new for old, new in offsets.items())
        has_moved = is_relocated or base != alone.weight_address
        if is_relocated:
            relocated = _relocated(program, offsets)
            runner = make_runner(alone.backend, alone.model, relocated, runner.signature, runner.host, alone.options)
        block = np.empty(0, np.uint8) if has_moved else alone.weight_block()
        super().__init__(alone.traced, runner, alone.backend, alone.options, block, alone.state_block.copy())
        self.share_state_with(alone)
        self.program = program
        self.weight_bytes = alone.weight_bytes
        self.weight_address = base
        self.weights = StoredTensors(buffers, weight_locations(program))
        self.buffers = buffers
        self._has_moved = has_moved

    def share_state_with(self, other: Instance) -> None:
        """Go on from the state of an instance that lays it out in the same way, and update it together with that."""
        self.state_block = other.state_block
        self.state_address = other.state_address
        self.state = other.state
        self.turn = other.turn
        self.generator = other.generator

    def weight_block(self) -> Block:
        return gathered(self.buffers, self.weight_bytes) if self._has_moved else super().weight_block()


def instance_beside(compiled: CompiledModel, weights: Weights, others: Sequence[SharingInstance]) -> SharingInstance:
    """Prepare a model's weights, and make an instance that keeps only the buffers which none of `others` has.

    A buffer that one of them has is freed as soon as it is packed, so the weights are never held twice.
    """
    store = WeightStore()
    for other in others:
        store.include(other.buffers.values())
    spans = weight_spans(compiled.programs.main)
    last_steps = _last_steps(compiled.programs, spans)
    known: Buffers = {}

    def free_duplicates(block: Pages, steps_run: int) -> None:
        for offset in [offset for offset, last in last_steps.items() if last < steps_run]:
            del last_steps[offset]
            if (found := store.find(block.bytes[offset : offset + spans[offset]])) is not None:
                known[offset] = found
                block.discard(offset, spans[offset])

    block = compiled.prepare(weights, after_steps=free_duplicates if others else None)
    return SharingInstance(compiled.instance_over(block), store.add(block.bytes, spans, known))


def _last_steps(programs: CompiledPrograms, spans: Spans) -> dict[int, int]:
    """Find the last step of the preparing program that writes or reads each buffer of `spans`, by its offset."""
    prepare = programs.prepare
    last_uses = {buffer: number for number, step in enumerate(prepare.steps) for buffer in step.buffers}
    starts = sorted(spans)
    last_steps = dict.fromkeys(starts, 0)
    # A large buffer is packed in several parts, each of which is an output.
    for output, offset in zip(prepare.outputs, programs.offsets, strict=True):
        if following := bisect.bisect_right(starts, offset):
            start = starts[following - 1]
            last_steps[start] = max(last_steps[start], last_uses.get(output, 0))
    return last_steps


def weight_spans(program: Program) -> Spans:
    """Give the size of each buffer of weights by its offset. An empty one has the offset of the next."""
    spans: dict[int, int] = {}
    for buffer in program.buffers:
        if buffer.storage is Storage.WEIGHT:
            spans[buffer.offset] = max(spans.get(buffer.offset, 0), typical(buffer.type.nbytes))
    return spans


def _relocated(program: Program, offsets: dict[int, int]) -> Program:
    def moved(buffer: Buffer) -> Buffer:
        return replace(buffer, offset=offsets[buffer.offset]) if buffer.storage is Storage.WEIGHT else buffer

    return replace(program, buffers=tuple(map(moved, program.buffers)))
