"""Calls cuBLAS and cuDNN through PyTorch, with the result in our own buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorglass.backends.cuda.library_calls import CUDNN, read_call
from tensorglass.ir.sizes import Symbol, evaluate
from tensorglass.program.program import Code
from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES
from tensorglass.schedule.kernels import Strided


def cudnn_may_use_tf32() -> bool:
    backend = torch.backends.cudnn
    settings = (backend.conv.fp32_precision, backend.fp32_precision, torch.backends.fp32_precision)  # type: ignore[attr-defined]
    return next((x for x in settings if x != "none"), "ieee") == "tf32"


def convolve_with_cudnn(
    out: Tensor, x: Tensor, w: Tensor, window: Sequence[Sequence[int]], deterministic: bool
) -> None:
    """`window` is the padding, the strides and the dilations."""
    deterministic = deterministic or torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    searches = torch.backends.cudnn.benchmark and not deterministic
    groups = x.shape[1] // w.shape[1]
    torch.ops.aten.cudnn_convolution.out(x, w, *window, groups, searches, deterministic, cudnn_may_use_tf32(), out=out)


class LibraryLauncher:
    def __init__(self, code: Code, deterministic: bool) -> None:
        (self._kernel, dtype), self._deterministic = read_call(code.image), deterministic
        self._dtype = TORCH_DTYPES[dtype]

    def __call__(self, buffers: Sequence[Tensor], faults: Tensor, sizes: dict[Symbol, int], tasks: int) -> None:
        out, a, b, *bias = (self._tensor(x, buffers[x.buffer], sizes) for x in self._kernel.tensors)
        if not out.numel():
            return
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            if self._kernel.library == CUDNN:
                self._convolve(out, a, b, [[evaluate(x, sizes) for x in axis] for axis in self._kernel.settings])
            elif bias:
                torch.addmm(bias[0], a[0], b[0], out=out[0])
            elif len(out) == 1:
                torch.mm(a[0], b[0], out=out[0])
            else:
                torch.bmm(a, b, out=out)

    def _tensor(self, place: Strided, memory: Tensor, sizes: dict[Symbol, int]) -> Tensor:
        shape, strides = ([evaluate(x, sizes) for x in part] for part in (place.shape, place.strides))
        for axis in reversed(
            range(len(shape))
        ):  # The stride of an axis of one is arbitrary, and libraries guess from it.
            if shape[axis] == 1:
                strides[axis] = max(
                    [1, *(n * step for n, step in zip(shape[axis + 1 :], strides[axis + 1 :], strict=True))]
                )
        elements = memory.view(self._dtype)
        return elements.as_strided(shape, strides, elements.storage_offset() + evaluate(place.offset, sizes))

    def _convolve(self, out: Tensor, x: Tensor, w: Tensor, axes: list[list[int]]) -> None:
        if len(axes) == 1:  # cuDNN starts at two.
            out, x, w, axes = out.unsqueeze(1), x.unsqueeze(1), w.unsqueeze(1), [[0, 1, 1], *axes]
        (out, x, w), (padding, stride, dilation) = (t.movedim(-1, 1) for t in (out, x, w)), zip(*axes, strict=True)
        if out.is_cuda and torch.backends.cudnn.enabled:
            convolve_with_cudnn(out, x, w, (padding, stride, dilation), self._deterministic)
        else:
            out.copy_(
                torch.convolution(
                    x, w, None, stride, padding, dilation, False, [0] * len(axes), x.shape[1] // w.shape[1]
                )
            )
