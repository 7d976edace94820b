import functools
import os
import signal

# Two workers share the cores. PyTorch's idle threads would spin, and take them from the other worker's test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.graphs import HandBuilder

import tensorglass as tg
from tensorglass.backends.cpu.backend import CpuBackend
from tensorglass.backends.cpu.isa import ISAS, CpuTarget, host_isas
from tensorglass.compiler import driver, pipeline
from tensorglass.compiler.cache_folder import cache_path

# A shell starts a background job with Ctrl-C ignored, and a test that interrupts an endless loop would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
pipeline.verify_each_pass = True
settings.register_profile("ci", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.load_profile("ci")


@pytest.fixture(autouse=True, scope="session")
def cache_of_the_run(tmp_path_factory):
    """The workers share one, and the user's own is left alone."""
    with pytest.MonkeyPatch.context() as patch:
        base = tmp_path_factory.getbasetemp()
        patch.setenv(
            "TENSORGLASS_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        patch.delenv("TENSORGLASS_CACHE_BYTES", raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", str(tmp_path / "cache"))
    return cache_path()


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    monkeypatch.delenv("TENSORGLASS_DEBUG", raising=False)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=ISAS)
def each_isa(request, monkeypatch):
    """Compile with each set's tiling and masks. A set that this machine lacks runs on the widest that it has."""
    isa = ISAS[request.param]
    target = CpuTarget(isa, isa if isa in host_isas() else host_isas()[0])
    monkeypatch.setattr(driver, "select_backend", lambda *requested: CpuBackend(target))
    return target


@pytest.fixture
def g():
    """An empty graph builder, under the name that the source gives one."""
    return HandBuilder()


@pytest.fixture
def dynamo():
    torch._dynamo.reset()
    if "tensorglass" not in torch._dynamo.list_backends():  # A source tree has no entry point until it is installed.
        from tensorglass.api.torch_compile import backend

        torch._dynamo.register_backend(backend, name="tensorglass")
    return functools.partial(torch.compile, backend="tensorglass")


@pytest.fixture
def queued(monkeypatch):
    """`queued(model, *examples)` compiles for a simulated GPU, and gives the engine and that GPU."""
    from support.gpus import QueuedDriver

    monkeypatch.setattr("tensorglass.backends.cuda.runtime.torch_driver.make_driver", QueuedDriver)
    monkeypatch.setenv("TENSORGLASS_CUDA_CHECK", "0")

    def build(model, *args, **options):
        engine = tg.compile(model, args, target="cuda", **options)
        return engine, engine._core.specializations.runner.executable.driver

    return build


@pytest.fixture(params=["engine", "backend"])
def route(request, dynamo):
    """`route(model, *examples)` compiles strictly, in each of the two ways."""
    if request.param == "engine":
        return lambda model, *examples: tg.compile(model, examples, strict=True)
    return lambda model, *examples: dynamo(model, fullgraph=True, options={"strict": True})
