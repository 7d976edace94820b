"""Captures CUDA graphs through the CUDA runtime, in a way that leaves the rest of the process alone.

`torch.cuda.CUDAGraph` would not. In PyTorch 2.11 it puts the default random generator into a state in which other
threads can't draw from it, and a graph owns its cuBLAS workspace only if everyone's workspaces are cleared first.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tensorglass.backends.cuda.driver import CaptureFailed, GraphPool
from tensorglass.system.locks import Lock


@functools.cache
def _runtime() -> Any:
    from cuda.bindings import runtime  # It comes with PyTorch's builds for CUDA, and the interpreter needs none.

    return runtime


def _call(function: str, *arguments: Any) -> Any:
    """Call a function of the CUDA runtime, and return its result if it has one."""
    status, *results = getattr(_runtime(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} gave {status.name}")
    return results[0] if results else None


class CudaGraphPool(GraphPool):
    """The pool of the graphs that are replayed on one stream, and the private stream on which they are captured.

    PyTorch keeps a cuBLAS workspace for each stream and thread. Only captures use the private stream, so its
    workspaces come from this pool and no other work touches them. If the user clears them, they only return here.
    """

    def __init__(self, device: int, stream: int) -> None:
        self.size = 0
        self._device = device
        self._replay_stream = stream
        self._lock = Lock()

    @functools.cached_property
    def _memory(self) -> torch.cuda.MemPool:
        return torch.cuda.MemPool()

    @functools.cached_property
    def _capture_stream(self) -> int:
        """A new stream, since `torch.cuda.Stream` hands out the same 32 to everyone.

        It is non-blocking, or another thread's work on the default stream would end the capture.
        """
        return int(_call("cudaStreamCreateWithFlags", _runtime().cudaStreamNonBlocking))

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        with self._lock.held:
            try:
                graph = self._record(work)
                try:
                    executable = _call("cudaGraphInstantiate", graph, 0)
                finally:
                    _call("cudaGraphDestroy", graph)
            except RuntimeError as error:
                raise CaptureFailed(str(error)) from error
            finally:
                self.size = sum(segment["total_size"] for segment in self._memory.snapshot(include_traces=False))
        replay = functools.partial(_call, "cudaGraphLaunch", executable, self._replay_stream)
        # CUDA waits for the graph's launches before it frees it. At exit, CUDA may have shut down already.
        weakref.finalize(replay, _call, "cudaGraphExecDestroy", executable).atexit = False
        return replay

    def _record(self, work: Callable[[], None]) -> Any:
        """Record what `work` queues as a graph, with this thread's allocations taken from the pool."""
        stream = self._capture_stream
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device)),
            torch.cuda.use_mem_pool(self._memory, self._device),
        ):
            # The stricter modes forbid calls that another thread, or a finalizer on this one, may make at any time.
            _call("cudaStreamBeginCapture", stream, _runtime().cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)
            try:
                work()
            except BaseException:
                status, unfinished = _runtime().cudaStreamEndCapture(stream)
                if not status:
                    _call("cudaGraphDestroy", unfinished)
                raise
            return _call("cudaStreamEndCapture", stream)


_pools: dict[tuple[int, int], CudaGraphPool] = {}


def pool_of(device: int, stream: int) -> CudaGraphPool:
    """Give the pool that all engines' graphs share on one stream.

    It lasts as long as the process, since PyTorch has no way to free one stream's cuBLAS workspaces.
    """
    return _pools.setdefault((device, stream), CudaGraphPool(device, stream))
