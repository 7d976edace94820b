"""Each backend's own passes: weight packing on the CPU, and library calls on CUDA, which need no Triton."""

import pytest
from support.graphs import assert_unchanged, expression, live, run

from tensorglass.backends.cpu.backend import CpuBackend
from tensorglass.backends.cpu.isa import AVX2, CpuTarget
from tensorglass.compiler.driver import start_job
from tensorglass.ir.convolution import Convolution, PackedConvolution
from tensorglass.ir.library import LibraryConvolution, LibraryMatMul
from tensorglass.ir.operators import MatMul, PackedMatMul
from tensorglass.ir.types import DType
from tensorglass.ir.winograd import WinogradOutput
from tensorglass.options import Options


def passes_of(backend):
    def run_all(graph):
        for graph_pass in backend.passes():
            graph = run(graph_pass, graph)
        return graph

    return run_all


@pytest.fixture
def cpu_passes():
    return passes_of(CpuBackend(CpuTarget(AVX2, AVX2)))


@pytest.fixture
def cuda_passes():
    return passes_of(start_job(Options(target="cuda")).backend)


def test_a_weight_is_packed_in_padded_panels_and_can_still_be_found(g, cpu_passes):
    result = cpu_passes(g.finish(g.linear("a", g.input("x", 3, 8), 101)))
    (y,) = result.outputs
    assert isinstance(y.op, PackedMatMul) and y.shape == (3, 101)
    panels, k, width = y.inputs[1].shape
    assert k == 8 and width % AVX2.lanes == 0 and (panels - 1) * width < 101 < panels * width
    alias = result.weights["a.weight"]
    assert alias.node is y.inputs[1] and alias.view.shape == (8, 101)


def test_a_weight_that_two_matmuls_share_is_packed_once(g, cpu_passes):
    w = g.weight("w", 8, 8)
    result = cpu_passes(g.finish(g.add(MatMul(), g.add(MatMul(), g.input("x", 3, 8), w), w)))
    first, second = live(result, PackedMatMul)
    assert first.inputs[1] is second.inputs[1]


def test_an_int8_weight_is_packed_as_bytes_with_a_scale(g, cpu_passes):
    result = cpu_passes(g.finish(g.linear("a", g.input("x", 3, 32), 16, "int8")))
    (matmul,) = live(result, PackedMatMul)
    assert (matmul.inputs[1].dtype, matmul.dtype) == (DType.I8, DType.I32)
    assert result.quantized["a.weight"].node.type.count == 16


@pytest.mark.parametrize(("channels", "transforms"), [(16, 0), (256, 1)])
def test_a_convolution_is_packed_with_or_without_winograd(g, cpu_passes, channels, transforms):
    result = cpu_passes(g.finish(g.convolve(g.input("x", 1, 16, 16, channels), 3, padding=1)))
    assert [type(node.op) for node in live(result, Convolution)] == [PackedConvolution]
    assert len(live(result, WinogradOutput)) == transforms


def test_a_matmul_of_two_activations_or_two_weights_is_not_packed(g, cpu_passes):
    x = g.input("x", 8, 8)
    w = g.weight("w", 8, 8)
    assert_unchanged(cpu_passes, g.finish(g.add(MatMul(), x, x), g.add(MatMul(), w, w)))


def test_a_long_k_and_a_convolution_go_to_libraries(g, cuda_passes):
    graph = g.finish(g.linear("a", g.input("x", 3, 128), 4), g.convolve(g.input("image", 1, 6, 6, 4), 3))
    assert [type(y.op) for y in cuda_passes(graph).outputs] == [LibraryMatMul, LibraryConvolution]


def test_a_library_takes_16_bit_operands_without_the_casts_around_it(g, cuda_passes):
    x, y = (g.cast(g.input(name, 8, 8, dtype=DType.F16), DType.F32) for name in "xy")
    (z,) = cuda_passes(g.finish(g.cast(g.add(MatMul(), x, y), DType.F16))).outputs
    assert (expression(z), z.dtype) == ("librarymatmul(x, y)", DType.F16)


def test_a_short_k_and_a_matmul_of_two_weights_go_to_no_library(g, cuda_passes):
    w = g.weight("w", 128, 128)
    assert_unchanged(cuda_passes, g.finish(g.linear("a", g.input("x", 3, 8), 4), g.add(MatMul(), w, w)))
