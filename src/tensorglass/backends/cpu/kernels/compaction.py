"""The kernel that lists the positions of a mask's true elements."""

from tensorglass.backends.cpu.builder import Value
from tensorglass.backends.cpu.builder.bytes import mask_bits, set_bits
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.schedule.kernels import CompactionKernel

# So many elements of the mask are tested at once. They fill an int64 with bits.
BLOCK = 64


def emit_compaction(frame: KernelFrame, kernel: CompactionKernel) -> CpuWorkload:
    """Emit one task that reads the mask a block at a time, and visits only the elements that are true."""
    b = frame.b
    mask = frame.at(kernel.mask, {kernel.element: 0})
    length = frame.size(kernel.element.extent)
    written = b.variable(0)

    def append(position: Value) -> None:
        with b.when(written.value < frame.size(kernel.count), likely=True):
            frame.buffers[0][written.value] = position
            written.value += 1

    whole = length - length % BLOCK
    with b.loop(whole, step=BLOCK) as start:
        with b.vectors_of(BLOCK):
            bits = mask_bits(b, mask.load(start))
        with set_bits(b, bits) as lane:
            append(start + lane)
    with b.loop(length, start=whole) as position, b.when(mask[position]):
        append(position)
    return CpuWorkload(tasks=1, work=kernel.element.extent)
