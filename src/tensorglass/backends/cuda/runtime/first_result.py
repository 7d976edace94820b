"""Checks an engine's first result against PyTorch's, for as long as the CUDA target is unproven on hardware."""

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

# The check looks for a broken kernel, and must let TF32 and a deep model's rounding errors pass. These bound the
# relative error of floats, and the fraction of integers that differ.
TOLERANCE = 0.02
HALF_TOLERANCE = 0.1


def check_first_result(runner: Runner[Any], reference: Reference, gpu: int | None) -> None:
    """Have the first call compared with `reference`, which runs where the model was traced: on `gpu`, or the CPU."""
    is_random = runner.host is not None and runner.host.draws_random_numbers
    is_wanted = not PROVEN_ON_HARDWARE and os.environ.get("TENSORGLASS_CUDA_CHECK") != "0"
    if isinstance(runner, DeviceRunner) and is_wanted and not is_random:
        has_halves = any(buffer.type.dtype.is_half for buffer in runner.program.buffers)
        tolerance = HALF_TOLERANCE if has_halves else TOLERANCE
        runner.first_call_check = functools.partial(_call_and_compare, reference, device_of(gpu), tolerance)


def _as_tensor(x: Any) -> Any:
    return from_numpy(np.array(x)) if isinstance(x, np.ndarray | np.generic) else x


def _generator_states() -> list[Tensor]:
    generators = (torch.default_generator, *torch.cuda.default_generators)
    return [generator.get_state() for generator in generators]


def _call_and_compare(
    reference: Reference,
    device: torch.device,
    tolerance: float,
    arguments: Sequence[Any],
    call: Callable[[], list[Any]],
) -> list[Any]:
    """Make the engine's call, run the reference on copies of the arguments, compare the two, and return the former."""
    with torch.no_grad(), torch._C._DisableAutocast():
        copies = [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in map(_as_tensor, arguments)]
        run_reference = reference(copies)
    generators = _generator_states()
    results = call()  # First, since it reports a bad index that would end PyTorch's use of the GPU.
    # No tag shows the random numbers that a fallback draws inside a subgraph or a custom operator.
    if not all(map(torch.equal, generators, _generator_states())):
        return results
    with torch.no_grad(), torch._C._DisableAutocast():
        for number, (got, want) in enumerate(zip(map(_as_tensor, results), run_reference(), strict=True)):
            if isinstance(got, Tensor):
                _check_output(number, got, want, tolerance)
    return results


def _check_output(number: int, got: Tensor, want: Tensor, tolerance: float) -> None:
    """Raise `WrongResult` if a float output is too far from PyTorch's. For an output of another type, only warn."""
    error = _relative_error(got.cpu(), want.cpu())
    if error <= tolerance:  # False for a NaN.
        return
    if got.is_floating_point():
        raise WrongResult(
            f"On the GPU, output {number} differs from PyTorch's by {error:.2g}. tg.compare finds the layer. "
            "If that output is mostly rounding or unset memory, set TENSORGLASS_CUDA_CHECK=0."
        )
    message = f"{error:.0%} of output {number} differs from PyTorch's, as it may if it ranks equal values."
    warnings.warn(message, TensorglassWarning, stacklevel=3)


def _relative_error(got: Tensor, want: Tensor) -> float:
    """Compare `got` with `want`: return the relative L2 error of floats, or the fraction of integers that differ."""
    if not want.numel() or want.layout is not torch.strided or want.is_complex():
        return 0
    if not want.is_floating_point():
        return float((got != want).double().mean())
    got = got.double()
    want = want.double()
    is_same = (got == want) | (got.isnan() & want.isnan())
    difference = torch.where(is_same, 0, got - want).norm()
    # A result that should be zero is all rounding error, so the error is absolute below a thousandth.
    scale = want[want.isfinite()].norm().clamp(min=1e-3 * want.numel() ** 0.5)
    return float(difference / scale)
