"""Grid sampling. A task takes a block of one image's samples, and works out their taps once for all the channels:

for each vector of samples: store each tap's offset in the image, and its weight
if the result is planar, for each channel and each vector of samples: gather the taps, and add them up
otherwise, for each sample and each vector of channels: load the taps, and add them up

A sample's taps along the last axis are nearly always neighbours in memory. In a planar image, each such *run* is then
gathered with one move.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Mask, Pointer, Value
from tensorglass.backends.cpu.builder.bytes import copy_bytes
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.gathers import LaneIndex, load_or_gather
from tensorglass.backends.cpu.kernels.grain import split
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.sizes import Axis, Size, ceil_divide, interval, stride_along, substitute
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import SamplingKernel

# The taps in a block, whose tables then take half of a small L1 cache.
BLOCK_TAPS = 1024
# With more samples, the reads of the grid and of the image would not overlap.
MAX_BLOCK_SAMPLES = 128


def emit_sampling(frame: KernelFrame, kernel: SamplingKernel) -> CpuWorkload:
    return _Sampler(frame, kernel).emit()


class _Tap(NamedTuple):
    """One tap of a vector of samples, along one axis or along several."""

    offset: Value
    is_inside: Value
    weight: Value

    def combined(self, other: "_Tap") -> "_Tap":
        return _Tap(self.offset + other.offset, self.is_inside & other.is_inside, self.weight * other.weight)


class _Sampler:
    """The emitter of one task. Its tables are `[tap, sample in the block]`. A tap outside the image has offset 0."""

    def __init__(self, frame: KernelFrame, kernel: SamplingKernel) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.dtype = frame.buffers[0].dtype
        self.taps = kernel.op.taps ** len(kernel.space)
        self.block = max(min(BLOCK_TAPS // self.taps, MAX_BLOCK_SAMPLES), self.b.lanes)
        strides = [stride_along(kernel.x.offset, axis) or 0 for axis in kernel.space]
        self.last_offset = sum((axis.extent - 1) * stride for axis, stride in zip(kernel.space, strides, strict=True))
        largest = max(interval(size)[1] for size in (self.last_offset, *(axis.extent for axis in kernel.space)))
        self.index_type = DType.I32 if largest < 2**30 else DType.I64
        self.offsets = frame.book("offsets", self.taps * self.block, self.index_type)
        self.is_inside = frame.book("inside", self.taps * self.block, DType.BOOL)
        self.weights = frame.book("weights", self.taps * self.block, self.dtype)
        self.run = kernel.op.taps if strides[-1] == 1 and not kernel.op.channels_last else 1
        if self.run > 1:
            self.run_offsets = frame.book("runs", self.taps // self.run * self.block, self.index_type)
            self.has_broken_run = self.b.variable(self.b.constant(0, DType.BOOL))

    def emit(self) -> CpuWorkload:
        b = self.b
        kernel = self.kernel
        images = kernel.image.extent
        blocks = split(kernel.sample.extent, largest=16 * self.block, multiple=b.lanes, other_tasks=images)
        image, part = self.frame.unravel_task(images, blocks.parts)
        start, stop = blocks.range(self.frame, part)
        pixels = self.frame.at(kernel.x, {kernel.image: image, kernel.channel: 0, **dict.fromkeys(kernel.space, 0)})
        with b.loop(stop, start, self.block) as first:
            end = b.minimum(first + self.block, stop)
            if self.run > 1:
                self.has_broken_run.value = False
            for sample, mask in self._vectors(first, end):
                self._store_taps(image, sample, mask, sample - first)
            if kernel.op.channels_last:
                self._sum_pixels(pixels, image, first, end)
            else:
                self._sum_planes(pixels, image, first, end)
        work = images * kernel.sample.extent * (kernel.channel.extent + 4) * self.taps * 4
        return CpuWorkload(tasks=images * blocks.parts, work=work)

    def _vectors(self, first: Value, end: Value) -> Iterator[tuple[Value, Mask]]:
        return self.b.vectors(end, first, has_tail=self.kernel.sample.extent % self.b.lanes != 0)

    def _coordinates(self, image: Value, sample: Value, mask: Mask, number: int) -> Value:
        """Load the coordinate of that number, for a vector of samples."""
        kernel = self.kernel
        grid = self.frame.buffers[kernel.grid.buffer]
        offset = substitute(kernel.grid.offset, {kernel.coordinate: number})

        def evaluate(size: Size, position: Value) -> Value:
            return self.b.unify(self.frame.size(size, {kernel.image: image, kernel.sample: position}))[0]

        def gather() -> Value:
            return grid.gather(self.b.broadcast(evaluate(offset, self.b.lane_indices() + sample)), mask)

        return load_or_gather(self.b, grid, LaneIndex(offset, kernel.sample, sample, evaluate), mask, gather)

    def _taps_along(self, axis: Axis, coordinates: Value) -> list[_Tap]:
        b = self.b
        op = self.kernel.op
        m = CpuMath(self.frame)
        extent = b.value(self.frame.size(axis.extent))
        stride = b.convert(b.value(self.frame.stride(self.kernel.x, axis)), self.index_type)
        length = b.broadcast(b.convert(extent, coordinates.dtype))
        source = op.source(m, coordinates, length)
        taps = []
        for tap in range(op.taps):
            pixel = b.convert(op.position(m, source, length, tap), self.index_type)  # NaN becomes negative.
            is_inside = (pixel >= 0) & (pixel < b.convert(extent, self.index_type))
            taps.append(_Tap(pixel * stride, is_inside, b.convert(op.weight(m, source, tap), self.dtype)))
        return taps

    def _store_taps(self, image: Value, sample: Value, mask: Mask, entry: Value) -> None:
        """Fill the tables from `entry` on, for a vector of samples."""
        space = self.kernel.space
        by_axis = [self._taps_along(x, self._coordinates(image, sample, mask, n)) for n, x in enumerate(space[::-1])]
        taps = [functools.reduce(_Tap.combined, corner) for corner in itertools.product(*by_axis[::-1])]
        for n, tap in enumerate(taps):
            self.offsets.store(n * self.block + entry, self.b.where(tap.is_inside, tap.offset, 0))
            self.is_inside.store(n * self.block + entry, tap.is_inside)
            if self.kernel.op.mode != "nearest":
                self.weights.store(n * self.block + entry, tap.weight)
        if self.run > 1:
            self._store_runs(taps, entry)

    def _store_runs(self, taps: list[_Tap], entry: Value) -> None:
        """Store where each run starts. One is broken if padding moves its taps, or if it overhangs the whole plane."""
        b = self.b
        last_start = b.convert(b.value(self.frame.size(self.last_offset + 1 - self.run)), self.index_type)
        is_broken = b.constant(0, DType.BOOL, b.lanes)
        for n in range(len(taps) // self.run):
            run = taps[n * self.run : (n + 1) * self.run]
            start = b.where(functools.reduce(operator.or_, (tap.is_inside for tap in run)), run[0].offset, 0)
            self.run_offsets.store(n * self.block + entry, start)
            is_broken |= (start < 0) | (start > last_start)
            for step, tap in enumerate(run[1:], 1):
                is_broken |= tap.is_inside & ~b.equal(tap.offset, start + step)
        self.has_broken_run.value |= b.any(is_broken)

    def _weighted_sum(self, values: Sequence[Value], weights: Sequence[Value]) -> Value:
        if self.kernel.op.mode == "nearest":
            return values[0]
        total = values[0] * weights[0]
        for value, weight in zip(values[1:], weights[1:], strict=True):
            total = self.b.fma(value, weight, total)
        return total

    def _sum_planes(self, pixels: Pointer, image: Value, first: Value, end: Value) -> None:
        """Compute a block of a planar result, with samples in the lanes."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        channels = frame.size(kernel.channel.extent)
        with b.loop(channels) as channel:
            plane = pixels + channel * frame.stride(kernel.x, kernel.channel)
            runs = self._copy_runs(plane, end - first) if self.run > 1 else None
            out = frame.buffers[0] + (image * channels + channel) * frame.size(kernel.sample.extent)
            for sample, mask in self._vectors(first, end):
                values = [self._read_tap(plane, runs, tap, sample - first) for tap in range(self.taps)]
                weights = [self.weights.load(tap * self.block + (sample - first)) for tap in range(self.taps)]
                out.store(sample, self._weighted_sum(values, weights), mask)

    def _read_tap(self, plane: Pointer, runs: Pointer | None, tap: int, sample: Value) -> Value:
        """Read one tap of a vector of the block's samples, from the copied `runs` if there are any."""
        entry = tap * self.block + sample
        is_inside = self.is_inside.load(entry)
        if runs is None:
            return plane.gather(self.b.convert(self.offsets.load(entry), DType.I64), is_inside)
        run, step = divmod(tap, self.run)
        return self.b.where(is_inside, runs.load_strided((run * self.block + sample) * self.run + step, self.run), 0)

    def _copy_runs(self, plane: Pointer, samples: Value) -> Pointer:
        """Copy a block's taps from one plane to scratch space, as `[run, sample, tap in the run]`."""
        b = self.b
        runs = self.frame.book("pixels", self.taps * self.block, self.dtype)
        run_size = self.block * self.run

        def copy(offsets: Pointer, to: Pointer, length: int) -> None:
            """Copy `length` elements for each sample."""
            with b.loop(samples, step=b.lanes) as at:
                for lane in range(b.lanes):
                    source = plane + b.convert((offsets + at)[lane], DType.I64)
                    copy_bytes(b, to + at * self.run + lane * self.run, source, length * self.dtype.size)

        with b.if_else(self.has_broken_run.value) as (broken, whole):
            with broken, b.loop(self.taps) as tap:
                copy(self.offsets + tap * self.block, runs + (tap // self.run * run_size + tap % self.run), 1)
            with whole, b.loop(self.taps // self.run) as run:
                copy(self.run_offsets + run * self.block, runs + run * run_size, self.run)
        return runs

    def _sum_pixels(self, pixels: Pointer, image: Value, first: Value, end: Value) -> None:
        """Compute a block of a channels-last result, with channels in the lanes."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        channels = frame.size(kernel.channel.extent)
        zeros = frame.book("zeros", ceil_divide(kernel.channel.extent, b.lanes) * b.lanes, self.dtype)
        with b.loop(channels, step=b.lanes) as channel:
            zeros.store(channel, 0)
        with b.loop(end, first) as sample:
            entries = [tap * self.block + (sample - first) for tap in range(self.taps)]
            addresses = [
                b.where(self.is_inside[n], (pixels + b.convert(self.offsets[n], DType.I64)).address, zeros.address)
                for n in entries
            ]
            weights = [self.weights[entry] for entry in entries]
            out = frame.buffers[0] + (image * frame.size(kernel.sample.extent) + sample) * channels
            for channel, mask in b.vectors(channels):
                values = [b.pointer(address, self.dtype).load(channel, mask) for address in addresses]
                out.store(channel, self._weighted_sum(values, weights), mask)
