"""While the CUDA target is unproven, an engine's first result is held against PyTorch's."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorglass.backends.cuda.runtime.runner import DeviceRunner
from tensorglass.backends.cuda.runtime.startup import PROVEN_ON_HARDWARE
from tensorglass.backends.interface import Reference
from tensorglass.errors import TensorglassWarning, WrongResult
from tensorglass.runtime.pytorch.tensors import device_of, from_numpy
from tensorglass.runtime.runner import Runner

# This looks for a broken kernel, and must let TF32 and a deep model's roundings pass. For integers it is a share.
TOLERANCE, HALF_TOLERANCE = 0.02, 0.1


def check_first_result(runner: Runner[Any], reference: Reference, gpu: int | None) -> None:
    """Have the first call compared with `reference`, which runs where the model was traced: on `gpu`, or the CPU."""
    is_random = runner.host is not None and runner.host.draws_random_numbers
    is_wanted = not PROVEN_ON_HARDWARE and os.environ.get("TENSORGLASS_CUDA_CHECK") != "0"
    if isinstance(runner, DeviceRunner) and is_wanted and not is_random:
        has_halves = any(buffer.type.dtype.is_half for buffer in runner.program.buffers)
        runner.first_call = functools.partial(
            _supervise, reference, device_of(gpu), HALF_TOLERANCE if has_halves else TOLERANCE
        )


def _as_tensor(x: Any) -> Any:
    return from_numpy(np.array(x)) if isinstance(x, np.ndarray | np.generic) else x


def _supervise(
    reference: Reference,
    device: torch.device,
    tolerance: float,
    arguments: Sequence[Any],
    call: Callable[[], list[Any]],
) -> list[Any]:
    with torch.no_grad(), torch._C._DisableAutocast():
        copies = [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in map(_as_tensor, arguments)]
        compute = reference(copies)
    results = call()  # First, since it reports a bad index that would end PyTorch's use of the GPU.
    with torch.no_grad(), torch._C._DisableAutocast():
        for number, (got, want) in enumerate(zip(map(_as_tensor, results), compute(), strict=True)):
            if isinstance(got, Tensor) and not (error := _distance(got.cpu(), want.cpu())) <= tolerance:
                if not got.is_floating_point():
                    message = (
                        f"{error:.0%} of output {number} differs from PyTorch's, as it may if it ranks equal values."
                    )
                    warnings.warn(message, TensorglassWarning, stacklevel=2)
                    continue
                raise WrongResult(
                    f"On the GPU, output {number} differs from PyTorch's by {error:.2g}. tg.compare finds the layer. "
                    "If that output is mostly rounding or unset memory, set TENSORGLASS_CUDA_CHECK=0."
                )
    return results


def _distance(got: Tensor, want: Tensor) -> float:
    if not want.numel() or want.layout is not torch.strided or want.is_complex():
        return 0
    if not want.is_floating_point():
        return float((got != want).double().mean())
    got, want = got.double(), want.double()
    difference = torch.where((got == want) | (got.isnan() & want.isnan()), 0, got - want).norm()
    # A result that should be zero is all rounding, so the error is absolute below a thousandth.
    return float(difference / want[want.isfinite()].norm().clamp(min=1e-3 * want.numel() ** 0.5))
