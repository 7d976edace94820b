"""Greedy non-maximum suppression, with one task for each class of each image.

The candidates go into a heap, since a limit on the selection usually leaves most of them unsorted. Each one that
comes off it is tested against the selected boxes, a vector of them at a time.
"""

from collections.abc import Sequence

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import SuppressionKernel

# A key's high half orders the scores, and its low half counts down from this, so that the first of equals is largest.
LAST_BOX = (1 << 32) - 1
# What a box costs on average, in operations on single elements of a vector.
WORK_PER_BOX = 16


def emit_suppression(frame: KernelFrame, kernel: SuppressionKernel) -> CpuWorkload:
    """Emit a kernel that writes how many boxes a class selects, and then which."""
    b = frame.b
    image_axis, class_axis, box_axis, edge_axis = kernel.axes
    images, classes, boxes, _ = (axis.extent for axis in kernel.axes)
    most, most_overlap, *floor = (frame.at(limit, {})[0] for limit in kernel.limits)
    heap = frame.book("heap", boxes, DType.I64)
    selected = [frame.book(f"edge{n}", boxes) for n in range(4)]
    count = b.value(frame.size(boxes))
    image, category = frame.unravel_task(images, classes)
    scores = frame.at(kernel.scores, {image_axis: image, class_axis: category, box_axis: 0})
    result = frame.buffers[0] + frame.task * (count + 1)

    heap_size = b.variable(_collect(b, scores, count, floor, heap))
    parents = heap_size.value // 2
    with b.loop(parents) as n:
        parent = parents - 1 - n
        _sift_down(b, heap, heap_size.value, parent, heap[parent])
    taken = b.variable(0)
    with b.forever() as finish_if:
        finish_if(b.equal(heap_size.value, 0) | (taken.value >= most))
        box = LAST_BOX - (heap[0] & LAST_BOX)
        heap_size.value -= 1
        _sift_down(b, heap, heap_size.value, b.constant(0), heap[heap_size.value])
        candidate = [frame.at(kernel.edges, {image_axis: image, box_axis: box, edge_axis: n})[0] for n in range(4)]
        with b.when(~_overlaps_any(b, candidate, selected, taken.value, most_overlap)):
            for column, edge in zip(selected, candidate, strict=True):
                column[taken.value] = edge
            taken.value += 1
            result[taken.value] = b.convert(box, DType.I32)
    result[0] = b.convert(taken.value, DType.I32)
    return CpuWorkload(tasks=images * classes, work=images * classes * boxes * WORK_PER_BOX)


def _collect(b: Builder, scores: Pointer, count: Value, floor: Sequence[Value], keys: Pointer) -> Value:
    """Write a key for each score that is above the `floor`, if there is one. Returns how many there are."""

    def passes(score: Value) -> Value:
        return score > floor[0] if floor else b.equal(score, score)

    found = b.variable(0)
    with b.loop(count, step=b.lanes) as start:
        end = b.minimum(start + b.lanes, count)
        mask = b.first_lanes(end - start)
        with b.when(b.any(passes(scores.load(start, mask)) & mask)), b.loop(end, start=start) as box:
            score = scores[box]
            bits = b.convert(b.reinterpret(score, DType.I32), DType.I64)
            # Sign and magnitude become two's complement, in which the two zeros are equal.
            rank = b.where(bits < 0, -(1 << 31) - bits, bits)
            # Every key is written, but the count advances only for a candidate.
            keys[found.value] = rank * (LAST_BOX + 1) + (LAST_BOX - box)
            found.value += b.convert(passes(score), DType.I64)
    return found.value


def _sift_down(b: Builder, heap: Pointer, size: Value, start: Value, key: Value) -> None:
    """Put `key` in the max-heap's hole at `start`, or as far below it as it belongs."""
    hole = b.variable(start)
    with b.forever() as break_if:
        left = 2 * hole.value + 1
        break_if(left >= size)
        right = b.minimum(left + 1, size - 1)
        child = b.where(heap[right] > heap[left], right, left)
        larger = heap[child]
        break_if(larger < key)
        heap[hole.value] = larger
        hole.value = child
    heap[hole.value] = key


def _overlaps_any(b: Builder, box: Sequence[Value], selected: Sequence[Pointer], count: Value, most: Value) -> Value:
    """Tell whether the intersection over the union of `box` and any of `count` selected boxes is above `most`."""

    def area(edges: Sequence[Value]) -> Value:
        return b.maximum(edges[2] - edges[0], 0) * b.maximum(edges[3] - edges[1], 0)

    own_area = area(box)
    overlaps = b.variable(b.constant(False, DType.BOOL))
    start = b.variable(0)
    with b.forever() as break_if:
        break_if(overlaps.value | (start.value >= count))
        mask = b.first_lanes(count - start.value)
        others = [column.load(start.value, mask) for column in selected]
        shared = area([*map(b.maximum, others[:2], box[:2]), *map(b.minimum, others[2:], box[2:])])
        overlaps.value = b.any((shared / (area(others) + own_area - shared) > most) & mask)
        start.value += b.lanes
    return overlaps.value
