"""Calls cuBLAS and cuDNN through PyTorch, and has them write straight into the program's buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorglass.backends.cuda.library_calls import CUDNN, read_call
from tensorglass.ir.sizes import Symbol, evaluate
from tensorglass.program.program import Code
from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES
from tensorglass.schedule.kernels import StridedTensor


def cudnn_may_use_tf32() -> bool:
    """Tell whether PyTorch's settings allow TF32 in convolutions. The most specific one that is set decides."""
    cudnn = torch.backends.cudnn
    settings = (cudnn.conv.fp32_precision, cudnn.fp32_precision, torch.backends.fp32_precision)  # type: ignore[attr-defined]
    precision = next((x for x in settings if x != "none"), "ieee")
    return precision == "tf32"


def convolve_with_cudnn(
    out: Tensor, x: Tensor, w: Tensor, window: Sequence[Sequence[int]], deterministic: bool
) -> None:
    """Have cuDNN convolve `x` with the filters `w` into `out`. `window` is the padding, strides and dilations."""
    deterministic = deterministic or torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    benchmark = torch.backends.cudnn.benchmark and not deterministic
    groups = x.shape[1] // w.shape[1]
    torch.ops.aten.cudnn_convolution.out(x, w, *window, groups, benchmark, deterministic, cudnn_may_use_tf32(), out=out)


class LibraryLauncher:
    """The `KernelLauncher` for a step that is one cuBLAS matmul or one cuDNN convolution."""

    def __init__(self, code: Code, deterministic: bool) -> None:
        self._call, dtype = read_call(code.image)
        self._dtype = TORCH_DTYPES[dtype]
        self._deterministic = deterministic

    def __call__(self, buffers: Sequence[Tensor], faults: Tensor, sizes: dict[Symbol, int], tasks: int) -> None:
        """View the step's buffers as strided tensors, and queue the library call on them."""
        out, a, b, *bias = (self._view(x, buffers[x.buffer], sizes) for x in self._call.tensors)
        if not out.numel():
            return
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            if self._call.library == CUDNN:
                axis_settings = [[evaluate(x, sizes) for x in axis] for axis in self._call.settings]
                self._convolve(out, a, b, axis_settings)
            elif bias:
                torch.addmm(bias[0], a[0], b[0], out=out[0])
            elif len(out) == 1:
                torch.mm(a[0], b[0], out=out[0])
            else:
                torch.bmm(a, b, out=out)

    def _view(self, operand: StridedTensor, memory: Tensor, sizes: dict[Symbol, int]) -> Tensor:
        """View a buffer's bytes as the tensor that `operand` describes, at this call's sizes."""
        shape = [evaluate(x, sizes) for x in operand.shape]
        strides = [evaluate(x, sizes) for x in operand.strides]
        # The stride of an axis of length 1 is arbitrary, but libraries guess the layout from it. Make it look dense.
        inner_span = 1
        for axis in reversed(range(len(shape))):
            if shape[axis] == 1:
                strides[axis] = inner_span
            inner_span = max(inner_span, shape[axis] * strides[axis])
        elements = memory.view(self._dtype)
        return elements.as_strided(shape, strides, elements.storage_offset() + evaluate(operand.offset, sizes))

    def _convolve(self, out: Tensor, x: Tensor, w: Tensor, axis_settings: list[list[int]]) -> None:
        """Convolve channels-last tensors. `axis_settings` has the padding, stride and dilation of each spatial axis."""
        if len(axis_settings) == 1:  # cuDNN needs at least two spatial axes.
            out, x, w = (tensor.unsqueeze(1) for tensor in (out, x, w))
            axis_settings = [[0, 1, 1], *axis_settings]
        out, x, w = (tensor.movedim(-1, 1) for tensor in (out, x, w))
        padding, stride, dilation = zip(*axis_settings, strict=True)
        if out.is_cuda and torch.backends.cudnn.enabled:
            convolve_with_cudnn(out, x, w, (padding, stride, dilation), self._deterministic)
        else:
            output_padding = [0] * len(axis_settings)
            groups = x.shape[1] // w.shape[1]
            out.copy_(torch.convolution(x, w, None, stride, padding, dilation, False, output_padding, groups))
