"""What this machine lacks, be it memory or a package, is named as such, and is not blamed on a sound file."""

import contextlib
import resource
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
import torch

import tensorglass as tg
from tensorglass.cli.arrays import read_arrays
from tensorglass.compiler import driver
from tensorglass.profiler import chrome
from tensorglass.program import engine_file

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
# More than the C library ever takes from the heap that it already has, so the system is asked for it.
LARGE = 96 << 20


@pytest.fixture
def saved(tmp_path):
    tg.compile(torch.nn.Linear(8, 8), (torch.ones(2, 8),)).save(tmp_path / "a.tg")
    return tmp_path / "a.tg"


@contextlib.contextmanager
def spare_memory(size):
    """Make the system refuse this process more than `size` further bytes."""
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    old = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + size, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, old)


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("package", "named"), [("triton", "Triton"), ("tensorglass.backends.cpu.launcher", "launcher")]
)
def test_a_missing_package_is_named(saved, empty_cache, monkeypatch, package, named):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tg.UnsupportedSystem, match=named):
        tg.load(saved, target="cuda")


@pytest.mark.parametrize(("module", "function"), [(engine_file, "decode"), (driver, "generate_programs")])
def test_running_out_of_memory_while_loading_is_no_damage(saved, empty_cache, monkeypatch, module, function):
    monkeypatch.setattr(module, function, raising(MemoryError()))
    with pytest.raises(tg.OutOfMemory, match=r"a\.tg"):
        tg.load(saved, trust_code=False)


@linux_only
def test_an_engine_file_that_cannot_be_mapped_is_out_of_memory(saved):
    with saved.open("r+b") as file:
        file.truncate(1 << 32)
    with pytest.raises(tg.OutOfMemory), spare_memory(1 << 28):
        tg.load(saved)


@linux_only
def test_arrays_and_onnx_models_that_do_not_fit_are_out_of_memory(tmp_path):
    zeros = np.zeros(LARGE, np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=zeros)
    with pytest.raises(tg.OutOfMemory), spare_memory(LARGE // 2):
        read_arrays(str(tmp_path / "a.npz"))

    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]> g () => (uint8[N] y) { y = Abs (w) }')
    model.graph.initializer.append(onnx.numpy_helper.from_array(zeros, "w"))
    onnx.save(model, tmp_path / "a.onnx")
    tg.compile(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]> g (float x) => (float x) {}'))
    for spare in LARGE // 2, LARGE * 3 // 2:  # Too little to read the file, and too little to parse it.
        with pytest.raises(tg.OutOfMemory), spare_memory(spare):
            tg.compile(tmp_path / "a.onnx")


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_an_output_or_a_copy_that_does_not_fit_is_out_of_memory(library):
    """No machine has the address space for these."""
    dynamic = ({0: torch.export.Dim.AUTO},)
    cube = tg.compile(lambda x: x[:, None, None] * x[:, None] * x, (torch.ones(3),), dynamic_shapes=dynamic)
    x = library.ones(1 << 19, dtype=library.float32)
    with pytest.raises(tg.OutOfMemory, match=f"{4 << 57:,} bytes"):
        cube(x)
    assert cube(x[:2]).tolist() == np.ones((2, 2, 2)).tolist()

    head = tg.compile(lambda x: x[:2] + 1, (torch.ones(5),), dynamic_shapes=dynamic)
    with pytest.raises(tg.OutOfMemory, match="'x'"):
        head(library.broadcast_to(x[:1], (1 << 57,)))


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.xplane.pb"])
def test_opening_a_small_trace_takes_little_memory(tmp_path, name):
    with tg.profile() as profile, tg.annotate("work"):
        pass
    profile.save(tmp_path / name)
    tracemalloc.start()
    try:
        loaded = tg.load_profile(tmp_path / name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(loaded.events) == len(profile.events) and peak < 16 << 20


def test_running_out_of_memory_on_a_trace_is_no_damage(tmp_path, monkeypatch):
    with tg.profile() as profile:
        pass
    monkeypatch.setattr(chrome, "read_chrome", raising(MemoryError()))
    with pytest.raises(tg.OutOfMemory, match=r"a\.json"):
        tg.load_profile(profile.save(tmp_path / "a.json"))
