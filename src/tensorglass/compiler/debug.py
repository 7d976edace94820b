"""`TENSORGLASS_DEBUG`: 1 prints the steps, 2 adds the graphs, 3 the LLVM IR and 4 the assembly, on standard error."""

import os
import sys
from collections.abc import Collection

from tensorglass.backends.cpu.builder.machine import assembly, llvm_ir
from tensorglass.backends.cpu.codegen import helper_module, kernel_module
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.cuda.codegen import generate_kernel
from tensorglass.backends.cuda.target import CudaTarget
from tensorglass.compiler.targets import AnyTarget
from tensorglass.engine.report import format_steps
from tensorglass.errors import OptionError
from tensorglass.ir.graph import Graph
from tensorglass.ir.printer import format_graph
from tensorglass.ir.types import DType
from tensorglass.program.program import Program
from tensorglass.schedule.kernels import Kernel

STEPS, GRAPHS, LLVM_IR, ASSEMBLY = 1, 2, 3, 4


def level() -> int:
    text = os.environ.get("TENSORGLASS_DEBUG", "").strip() or "0"
    if text not in ("0", "1", "2", "3", "4"):
        raise OptionError(f"TENSORGLASS_DEBUG is {text!r}. Set it to a number from 0 to 4, or unset it.")
    return int(text)


def _show(title: str, text: str) -> None:
    print(f"=== {title} ===\n{text}\n", file=sys.stderr)


def show_program(program: Program, traced: Graph) -> None:
    if level() >= STEPS:
        _show(f"{len(program.steps)} steps over {len(program.buffers)} buffers", format_steps(program, traced))


def show_graph(title: str, graph: Graph, before: Graph | None = None) -> None:
    if level() >= GRAPHS:
        _show(f"graph {title}", "unchanged" if before and before.nodes == graph.nodes else format_graph(graph))


def show_code(kernel: Kernel, dtypes: tuple[DType, ...], shown: Collection[str], target: AnyTarget) -> None:
    if level() >= LLVM_IR and isinstance(target, CudaTarget):
        code = generate_kernel(kernel, dtypes, target).code
        _show(f"source of {code.symbol}", code.image.decode())
    elif level() >= LLVM_IR and isinstance(target, CpuTarget):
        module, symbol, *_ = kernel_module(kernel, dtypes, target)
        modules = {x.symbol: helper_module(x, target) for x in module.helpers if x.symbol not in shown} | {
            symbol: module
        }
        for symbol, module in modules.items():
            _show(f"LLVM IR of {symbol}", llvm_ir(module))
            if level() >= ASSEMBLY:
                _show(f"assembly of {symbol}", assembly(module))
