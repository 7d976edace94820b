"""Check that this machine and this installation can compile and run, and say what is missing."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Callable

import numpy as np

from tensorglass.backends.cpu.isa import host_isas, select_target
from tensorglass.cli.terminal import add_json_flag, show
from tensorglass.compiler.cache_folder import CacheFolder, cache_path, max_bytes
from tensorglass.errors import TensorglassError
from tensorglass.memory.pictures import format_bytes
from tensorglass.system.cores import available_cores
from tensorglass.system.platform import architecture
from tensorglass.system.toolchain import find_c_compiler
from tensorglass.version import RELEASE

_REQUIRED = ("numpy", "llvmlite", "ml_dtypes")
_OPTIONAL = {
    "torch": "PyTorch models",
    "transformers": "Hugging Face names",
    "onnx": "ONNX models",
    "triton": "for a GPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    checks = [
        _check("tensorglass", lambda: f"{RELEASE} on Python {platform.python_version()}"),
        _check("system", lambda: f"{sys.platform} on {architecture()}, {available_cores()} cores available"),
        _check("vectors", lambda: f"{select_target(None)}, of {', '.join(isa.name for isa in host_isas())}"),
        *(_package(name) for name in (*_REQUIRED, *_OPTIONAL)),
        *([_check("C compiler", find_c_compiler, otherwise="warning")] if importlib.util.find_spec("triton") else []),
        _check("cache", _cache, otherwise="warning"),
        _check("compiler", _compile_and_run),
    ]
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("TENSORGLASS_")}
    healthy = all(check["status"] != "failed" for check in checks)
    lines = ["{status:8} {name:13} {detail}".format_map(check) for check in checks]
    lines += [f"{'set':8} {name}={value}" for name, value in settings.items()]
    show(arguments, {"healthy": healthy, "checks": checks, "environment": settings}, lines)
    return 0 if healthy else 1


def _check(name: str, probe: Callable[[], str], otherwise: str = "failed") -> dict[str, str]:
    """Run one probe. It passes unless it raises, and then has the status `otherwise`."""
    try:
        return {"name": name, "status": "ok", "detail": probe()}
    except Exception as error:  # Finding what is broken is this command's job.
        return {"name": name, "status": otherwise, "detail": str(error) or type(error).__name__}


def _package(name: str) -> dict[str, str]:
    """Check that a package is installed. An optional one's absence is no failure."""
    check = _check(name, lambda: importlib.metadata.version(name), "failed" if name in _REQUIRED else "absent")
    return check | {"detail": f"needed only to compile {_OPTIONAL[name]}"} if check["status"] == "absent" else check


def _cache() -> str:
    """Check that the cache's folder can be written, and say how full it is."""
    if not max_bytes():
        return "in memory only"
    folder = CacheFolder(cache_path())
    folder.make()
    tempfile.TemporaryFile(dir=folder.path).close()
    used = sum(entry.size for entry in folder.entries())
    return f"{format_bytes(used)} of {format_bytes(max_bytes())} in {folder.path}"


def _compile_and_run() -> str:
    """Compile and check a matmul. One helper is generated afresh, since cached code would prove nothing of LLVM."""
    from tensorglass.backends.cpu.codegen import generate_helper
    from tensorglass.backends.cpu.kernels.microkernels import Transpose
    from tensorglass.compiler.driver import compile_model, start_job
    from tensorglass.frontends.imported import ImportedModel
    from tensorglass.ir.builder import GraphBuilder
    from tensorglass.ir.graph import Graph, Source
    from tensorglass.ir.operators import Input, MatMul
    from tensorglass.ir.types import DType, TensorType
    from tensorglass.options import Options
    from tensorglass.program.signature import Argument, Signature
    from tensorglass.runtime.tensors import NUMPY

    g = GraphBuilder()
    shape = (256, 256)
    target = select_target(None)
    options = Options()
    generate_helper(Transpose(), target)
    g.sources = (Source("doctor"),)
    x = g.add(Input("x", TensorType(shape, DType.F32)))
    graph = Graph(g.nodes, [x], [g.add(MatMul(), x, x)])
    signature = Signature((Argument("x", shape, x.dtype),), ((0, 1),))
    instance = compile_model(ImportedModel("doctor", graph, signature, weights={}), start_job(options))
    numbers = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    if not np.array_equal(instance.run(NUMPY, [numbers], options.thread_count())[0], numbers @ numbers):
        raise TensorglassError("a compiled matrix product is wrong")
    return f"a compiled matrix product is right on {options.thread_count()} threads"
