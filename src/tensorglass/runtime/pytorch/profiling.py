"""Shows our kernels to `torch.profiler`. Importing this does not load PyTorch."""

import functools
from types import ModuleType
from typing import Any

from tensorglass.program.program import KernelStep
from tensorglass.runtime.stepping import Observer
from tensorglass.system.imports import is_imported


def is_pytorch_profiling() -> bool:
    # The flag is missing while another thread is still importing the module.
    return is_imported("torch.autograd.profiler") and getattr(_profiler(), "_is_profiler_enabled", False)


@functools.cache
def _profiler() -> ModuleType:
    """Import PyTorch's profiler once, since every call of an engine asks for it."""
    from torch.autograd import profiler

    return profiler


class ProfilerRanges(Observer):
    """Opens a range around each kernel, since `torch.profiler` takes events only as they happen."""

    _range: Any = None

    def before(self, step: int) -> None:
        from torch._C._profiler import _RecordFunctionFast

        if isinstance(running := self.call.program.steps[step], KernelStep):
            name = f"tensorglass::{running.symbol} {running.title.module}:{running.title.operator}"
            self._range = _RecordFunctionFast(name)
            self._range.__enter__()

    def after(self, step: int) -> None:
        self.end(None)

    def end(self, error: BaseException | None) -> None:
        if self._range is not None:
            self._range.__exit__(None, None, None)
            self._range = None
