"""A 3 by 3 convolution of 8-bit integers by Winograd's F(4x4, 3x3), which here is exact.

It takes a quarter of the multiplications, on operands of 16 bits, which x86 multiplies at half the rate of bytes or
better. The transformed weights are eight times as large as the model's, so they are never kept. A task takes a block
of patches, of 4 by 4 output pixels each, and a group of panels:

    transform the 6 by 6 input pixels of each patch
    for each panel:
        for each chunk of the input channels:
            transform the weights
            multiply at each of the 36 points
        for each run of patches along the image: transform the products back, and apply the epilogue
"""

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.grain import fewest_parts, split
from tensorglass.backends.cpu.kernels.integer_epilogue import emit_wide_epilogue
from tensorglass.backends.cpu.kernels.integer_windows import Positions, each_run, is_inside, padding_pixel
from tensorglass.backends.cpu.kernels.integer_winograd_microkernels import (
    CHUNK,
    PATCH,
    POINTS,
    SIDE,
    TAPS,
    MultiplyPoints,
    TransformInput,
    TransformOutput,
    TransformWeights,
    weight_stride,
)
from tensorglass.ir.quantization import PANEL_BOUNDS
from tensorglass.ir.sizes import Axis, ceil_divide, minimum, product, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import IntegerConvolutionKernel

I16 = DType.I16
I32 = DType.I32
I64 = DType.I64
# The most patches in a task. More would share the weights' transform, but their operands would leave the L2 cache.
MAX_PATCHES = 56
# Transforming a panel takes as long as multiplying it by this many patches.
WEIGHT_COST = 4
# With fewer input or output channels, the transforms of the input and the output take what the multiplications save.
MIN_CHANNELS = 32


def suits_winograd(b: Builder, kernel: IntegerConvolutionKernel) -> bool:
    """Tell whether a convolution has the form that Winograd's method needs, and is faster by it."""
    channels = kernel.k.extent
    if b.target.isa.architecture != "x86_64" or [tap.extent for tap in kernel.taps] != [TAPS, TAPS]:
        return False
    if not isinstance(channels, int) or channels % (2 * b.lanes):
        return False
    if min(channels, typical(kernel.column.extent)) < MIN_CHANNELS:
        return False
    if not all(_steps_like(kernel, *axes) for axes in zip(kernel.pixels[1:], kernel.taps, strict=True)):
        return False
    image = [typical(axis.extent) for axis in kernel.pixels[1:]]
    patches = typical(product(ceil_divide(extent, PATCH) for extent in image))
    return 2 * POINTS * (patches + WEIGHT_COST) < TAPS * TAPS * typical(product(image))


def _steps_like(kernel: IntegerConvolutionKernel, pixel: Axis, tap: Axis) -> bool:
    """Tell whether a step to the next pixel moves as far along the input as a step to the next tap."""
    strides = [(stride_along(size, pixel), stride_along(size, tap)) for size in (kernel.a.offset, *kernel.guards)]
    return all(by_pixel is not None and by_pixel == by_tap for by_pixel, by_tap in strides)


class IntegerWinograd:
    """The emitter of one task of a convolution for which `suits_winograd` holds."""

    def __init__(self, frame: KernelFrame, kernel: IntegerConvolutionKernel) -> None:
        """Cut the result into tasks, and emit the code that finds this task's patches and panels."""
        assert kernel.panel_width
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.width = kernel.panel_width
        self.channels = typical(kernel.k.extent)
        self.chunk = min(self.channels, CHUNK)
        self.chunks = typical(ceil_divide(self.channels, CHUNK))
        images, *image = (axis.extent for axis in kernel.pixels)
        self.grid = (images, *(ceil_divide(extent, PATCH) for extent in image))
        patches = product(self.grid)
        self.scratch_patches = minimum(patches, MAX_PATCHES)
        # The distances between points. A spare cache line spreads the 36 of them over the cache's sets.
        self.input_stride = self.scratch_patches * self.chunk + CACHE_LINE // I16.size
        self.product_stride = self.scratch_patches * self.width + CACHE_LINE // I32.size

        # Each group of panels transforms the input again, and each block of patches the weights.
        batch = kernel.batch.extent
        self.panels = ceil_divide(kernel.column.extent, self.width)
        panel_groups = split(self.panels, other_tasks=batch * fewest_parts(patches, MAX_PATCHES), repeats_work=True)
        blocks = split(
            patches,
            largest=MAX_PATCHES,
            smallest=MAX_PATCHES // 2,
            other_tasks=batch * panel_groups.parts,
            repeats_work=True,
        )
        self.tasks = batch * blocks.parts * panel_groups.parts
        self.batch, block, group = frame.unravel_task(batch, blocks.parts, panel_groups.parts)
        self.patches = blocks.range(frame, block)
        self.first_panel, self.end_panel = panel_groups.range(frame, group)

    def emit(self) -> CpuWorkload:
        frame = self.frame
        kernel = self.kernel
        inputs = frame.book("inputs", self.chunks * POINTS * self.input_stride, I16)
        products = frame.book("products", self.chunks * POINTS * self.product_stride, I32)
        self._transform_input(inputs)
        with self.b.loop(self.end_panel, self.first_panel) as panel:
            self._multiply(inputs, panel, products)
            self._finish(products, panel)
        work = kernel.batch.extent * kernel.row.extent * kernel.column.extent * self.channels * 3
        return CpuWorkload(self.tasks, work)

    def _transform_input(self, inputs: Pointer) -> None:
        """Transform the task's patches into `inputs[chunk, point, patch, channel]`."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        padding = padding_pixel(frame, kernel, self.channels)
        table = b.stack_array(I64, POINTS)
        transform = TransformInput(frame.buffers[kernel.a.buffer].dtype)
        image_axis, y_axis, x_axis = kernel.pixels
        y_tap, x_tap = kernel.taps
        with each_run(frame, self.patches, self.grid) as ((start, stop), (image, y, x)), b.loop(stop, start) as patch:
            with b.loop(SIDE) as i, b.loop(SIDE) as j:
                positions: Positions = {kernel.batch: self.batch, kernel.k: 0, image_axis: image}
                positions |= self._reader(y_axis, y_tap, y * PATCH + i)
                positions |= self._reader(x_axis, x_tap, (patch + (x - start)) * PATCH + j)
                is_read = b.maximum(positions[y_tap], positions[x_tap]) < TAPS
                address = frame.at(kernel.a, positions).address
                table[i * SIDE + j] = b.where(is_read & is_inside(frame, kernel, positions), address, padding.address)
            with b.loop(self.chunks) as chunk:
                to = inputs + chunk * frame.size(POINTS * self.input_stride) + (patch - self.patches[0]) * self.chunk
                b.call(transform, table, chunk * CHUNK, self._chunk_size(chunk), to, frame.size(self.input_stride))

    def _chunk_size(self, chunk: Value) -> Value:
        return self.b.minimum(self.channels - chunk * CHUNK, CHUNK)

    def _reader(self, pixel: Axis, tap: Axis, position: Value) -> Positions:
        """Find a pixel and a tap that read the padded input at `position`. If none does, the tap is past the last."""
        nearest = self.b.minimum(position, self.frame.size(pixel.extent - 1))
        return {pixel: nearest, tap: position - nearest}

    def _panel_number(self, panel: Value) -> Value:
        return self.batch * self.frame.size(self.panels) + panel

    def _multiply(self, inputs: Pointer, panel: Value, products: Pointer) -> None:
        """Multiply the transformed patches by one panel, into `products[chunk, point, patch, column]`."""
        b = self.b
        frame = self.frame
        tap_size = self.channels * self.width
        weights = frame.at(self.kernel.b, {}) + self._panel_number(panel) * (TAPS * TAPS * tap_size)
        transformed = frame.book("weights", POINTS * weight_stride(self.width), I32)
        transform = TransformWeights(self.width, weights.dtype)
        multiply = MultiplyPoints(b.target.isa.tile_of_width(self.width), self.chunk)
        first_patch, end_patch = self.patches
        with b.loop(self.chunks) as chunk:
            k = self._chunk_size(chunk)
            start = chunk * (CHUNK * self.width)
            b.call(transform, weights + start, tap_size, k, transformed)
            a = (inputs + chunk * frame.size(POINTS * self.input_stride), frame.size(self.input_stride))
            c = (products + chunk * frame.size(POINTS * self.product_stride), frame.size(self.product_stride))
            part_of_next_panel = weights + (tap_size + start) * (TAPS * TAPS)
            b.call(multiply, *a, end_patch - first_patch, k, transformed, *c, part_of_next_panel)

    def _finish(self, products: Pointer, panel: Value) -> None:
        """Transform one panel's products into the pixels' sums, and apply the epilogue to each line of them."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        height, width = (frame.size(axis.extent) for axis in kernel.pixels[1:])
        line_size = minimum(self.grid[-1], MAX_PATCHES) * PATCH * self.width
        sums = frame.book("sums", PATCH * line_size, I32)
        column_sums = frame.at(kernel.per_column, {}) + self._panel_number(panel) * (self.width + PANEL_BOUNDS)
        zero = frame.at(kernel.zero, {})[0]
        signed_zero = b.convert(zero, I64) - (0 if zero.dtype.is_signed else 128)
        with each_run(frame, self.patches, self.grid) as ((start, stop), (image, y, x)):
            source = (products + (start - self.patches[0]) * self.width, frame.size(self.product_stride), self.chunks)
            to = (sums, frame.size(line_size))
            b.call(TransformOutput(self.width), *source, stop - start, column_sums, signed_zero, *to)
            pixels = b.minimum((stop - start) * PATCH, width - x * PATCH)
            with b.loop(b.minimum(height - y * PATCH, PATCH)) as line:
                first_row = (image * height + y * PATCH + line) * width + x * PATCH
                rows = (first_row, first_row + pixels)
                line_sums = sums + line * frame.size(line_size)
                emit_wide_epilogue(frame, kernel, self.batch, rows, panel * self.width, line_sums, self.width)
