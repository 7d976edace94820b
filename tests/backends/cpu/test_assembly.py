"""Reads each instruction set's assembly, which LLVM writes for any of them on any machine."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.assembly import VECTOR_ON_STACK, innermost_loops

import tensorglass as tg
from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.codegen import helper_module, kernel_module
from tensorglass.backends.cpu.isa import AVX2, AVX512, GENERIC, ISAS, NEON, CpuTarget, Tile, host_isas, select_target
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, GemmMicrokernel
from tensorglass.backends.cpu.launcher import Launcher
from tensorglass.compiler import program_builder as assembler

FMA = {
    AVX512: r"vfmadd\d+ps\s.*%zmm",
    AVX2: r"vfmadd\d+ps\s.*%ymm",
    NEON: r"fmla(\.4s|\s+v\d+\.4s)",
    GENERIC: r"mulps|fmla",
}
# How the end of a ragged row is reached: under a mask where the ISA has them, and otherwise one lane at a time.
LANE_STORE_ON_ARM = r"st1(\.s)?\s+\{ ?v\d+(\.s)? ?\}\[\d\]"
TAIL_ACCESS = {
    AVX512: r"\{%k\d\}",
    AVX2: "vmaskmovps",
    NEON: LANE_STORE_ON_ARM,
    GENERIC: rf"\bmovss\s+%xmm\d+, -?\d*\(%r(?!sp)|{LANE_STORE_ON_ARM}",
}
MULTIPLY = {AVX512: r"vmulps\s.*%zmm", AVX2: r"vmulps\s.*%ymm", NEON: r"fmul.*\.4s", GENERIC: r"mulps|fmul.*\.4s"}


@pytest.mark.parametrize(("strided", "known_step"), [(False, 0), (True, 0), (True, 64)])
@pytest.mark.parametrize(("name", "shape"), [(name, shape) for name, isa in ISAS.items() for shape in isa.tiles])
def test_the_tile_is_all_multiply_adds_and_spills_nothing(name, shape, strided, known_step):
    isa = ISAS[name]
    product = GemmMicrokernel(Tile(*shape, isa.lanes), strided, prefetches=int(not strided), known_step=known_step)
    loop = max(innermost_loops(assembly(helper_module(product, CpuTarget(isa, isa)))), key=len)
    assert len(re.findall(FMA[isa], loop)) == shape[0] * shape[1] * UNROLL
    assert not re.search(VECTOR_ON_STACK, loop)
    assert strided or re.search("prefetch|prfm", loop)


@pytest.fixture(scope="module")
def transformer_kernels():
    def block(x, w):
        x = F.gelu(F.layer_norm(x, x.shape[-1:]) @ w)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).softmax(-1).tanh()

    seen, compile_kernel = [], assembler.compile_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembler, "compile_kernel", lambda *key: seen.append(key[:2]) or compile_kernel(*key))
        tg.compile(block, (torch.randn(1, 2, 70, 83), torch.randn(83, 83)), strict=True)
    return seen


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_kernels_are_vector_code_that_calls_no_library(transformer_kernels, isa):
    texts = [assembly(kernel_module(*key, CpuTarget(isa, isa))[0]) for key in transformer_kernels]
    assert len(texts) == 4
    for text in texts:
        assert re.search(MULTIPLY[isa], text)
        assert all(
            callee.startswith(("tile_", "transpose")) for callee in re.findall(r"\b(?:callq?|bl)\s+_?(\w+)", text)
        )
        assert isa is AVX512 or "zmm" not in text
    assert re.search(TAIL_ACCESS[isa], texts[0])


@pytest.mark.parametrize(("isa", "pause"), [(AVX2, "pause"), (NEON, "isb")], ids=["x86", "arm"])
def test_the_launcher_compiles_for_each_architecture(isa, pause):
    assert pause in assembly(helper_module(Launcher(), CpuTarget(isa, isa)))


def test_the_environment_caps_the_vector_set(monkeypatch):
    order = list(ISAS.values())
    for name, cap in ISAS.items():
        monkeypatch.setenv("TENSORGLASS_ISA", name)
        assert select_target(None).isa is next(isa for isa in host_isas() if order.index(isa) >= order.index(cap))
    monkeypatch.setenv("TENSORGLASS_ISA", "sse9")
    with pytest.raises(tg.OptionError, match=r"sse9.*avx2"):
        select_target(None)
