"""These tests run on a GPU if there is one, and otherwise on the CPU under TRITON_INTERPRET=1."""

import contextlib
import threading
from collections import defaultdict, deque
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from support.helpers import with_statistics
from tensorglass.backends.cuda.jit import is_interpreting
from tensorglass.backends.cuda.runtime.torch_driver import InterpretedDriver

DEVICE = "cpu" if is_interpreting() else "cuda"
runs_kernels = pytest.mark.skipif(
    not is_interpreting() and not torch.cuda.is_available(), reason="needs a GPU or TRITON_INTERPRET=1"
)
needs_gpu = pytest.mark.skipif(is_interpreting() or not torch.cuda.is_available(), reason="needs a GPU")
simulated = pytest.mark.skipif(not is_interpreting(), reason="needs TRITON_INTERPRET=1")

_TEXT = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL = {
    "bert": _TEXT,
    "llama": _TEXT | {"num_key_value_heads": 2, "use_cache": False},
    "resnet": {"embedding_size": 8, "hidden_sizes": [32, 72], "depths": [1, 2]},
}


def network():
    return nn.Sequential(nn.Linear(80, 72), nn.GELU(), nn.Linear(72, 8), nn.LayerNorm(8))


def small_model(kind, dtype=torch.float32):
    model = with_statistics(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SMALL[kind])))
    if kind == "resnet":
        return model.to(DEVICE, dtype), (torch.randn(2, 3, 33, 30).to(DEVICE, dtype),)
    mask = (torch.arange(37) < torch.tensor([[37], [20]])).long()
    return model.to(DEVICE, dtype), (torch.randint(99, (2, 37)).to(DEVICE), mask.to(DEVICE))


def mock_torch_cuda(monkeypatch, results):
    """Make functions and classes of `torch.cuda` give these results. Each still refuses any wrong argument."""
    for name, result in results.items():
        real = getattr(torch.cuda, name)
        if name in ("Event", "ExternalStream"):  # Their parameters are those of __new__.
            fake = mock.create_autospec(real.__new__, return_value=result)
            monkeypatch.setattr(torch.cuda, name, lambda *a, fake=fake, **k: fake(None, *a, **k))
        else:
            monkeypatch.setattr(torch.cuda, name, mock.create_autospec(real, return_value=result))


CUBLAS_WORKSPACE = 32 << 20


class SimulatedPool:
    def __init__(self, gpu):
        self.gpu, self.queue, self.size = gpu, gpu.queues[gpu.stream()], 0

    def capture(self, work):
        self.gpu.captures += 1
        self.gpu.recording = nodes = []
        try:
            work()
        finally:
            self.gpu.recording = None
        return lambda: self.queue.extend(nodes)


class QueuedDriver(InterpretedDriver):
    """A GPU at its least helpful: nothing runs until it is waited for, and then the streams take turns."""

    def __init__(self, device, deterministic, is_interpreting, load_kernel):
        super().__init__(torch.device("cpu"), deterministic, load_kernel)
        self.device, self.queues, self.local = device, defaultdict(deque), threading.local()
        self.recording, self.launches, self.captures, self.shared = None, 0, 0, set()
        self.pools = {}

    @contextlib.contextmanager
    def on(self, stream):
        before, self.local.stream = self.stream(), stream
        yield
        self.local.stream = before

    def stream(self):
        return getattr(self.local, "stream", 0)

    def enqueue(self, work):
        (self.queues[self.stream()] if self.recording is None else self.recording).append(work)

    def allocate(self, size):
        return super().allocate(size).fill_(0xFF)

    def share(self, memory):
        self.shared.add(self.stream())

    def copy(self, targets, sources):
        self.enqueue(lambda: InterpretedDriver.copy(self, targets, sources))

    def clear(self, memory):
        self.enqueue(memory.zero_)

    def upload(self, memory, data):
        self.copy([memory], [torch.from_numpy(data.copy())])

    def download(self, memory):
        self.copy([staging := torch.empty_like(memory)], [memory])
        self.wait_for(None)
        return staging.numpy()

    def load(self, code, dtypes, is_library):
        launch = super().load(code, dtypes, is_library)

        def later(*arguments):
            self.launches += 1
            if is_library and self.recording is not None:
                self.graph_pool().size = CUBLAS_WORKSPACE
            self.enqueue(lambda: launch(*arguments))

        return later

    def graph_pool(self):
        return self.pools.setdefault(self.stream(), SimulatedPool(self))

    def wait_for(self, mark):
        while queue := self.queues[self.stream()]:
            queue.popleft()()

    def synchronize(self):
        with self.using():
            while busy := [queue for queue in self.queues.values() if queue]:
                for queue in busy:
                    queue.popleft()()
