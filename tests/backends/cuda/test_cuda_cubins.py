"""Triton's compiler, which needs no GPU. It can't run in a process that interprets."""

import random
import sys

import pytest
import torch
from support import catalogue
from support.helpers import LONG
from support.hub import skip_if_hub_is_unreachable
from support.paths import ROOT
from torch import nn

import tensorglass as tg
from tensorglass.backends.cuda.jit import compile_cubin, is_interpreting
from tensorglass.backends.cuda.runtime.startup import cubins_of
from tensorglass.ir import pointwise as pw
from tensorglass.ir.types import DType

sys.path.insert(0, str(ROOT / "benchmarks/yardstick"))
import workloads

pytestmark = pytest.mark.skipif(is_interpreting(), reason="needs Triton's compiler")
# The others differ from these in their sizes alone, or take long to trace.
QUICK = ("mlp-1", "minilm-1x128", "resnet50-1")


def check_cubins(model, args, capabilities=(80, 90), **options):
    program = tg.compile(model, args, target="cuda", **options)._core.specializations.runner.program
    for capability in capabilities:
        cubins = cubins_of(program, capability)
        assert all(cubin.startswith(b"\x7fELF") for cubin in cubins.values())
    return cubins


@pytest.mark.hub
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16] if LONG else [torch.float16], ids=str)
@pytest.mark.parametrize("name", workloads.WORKLOADS if LONG else QUICK)
def test_every_kernel_of_the_yardstick(name, dtype):
    with skip_if_hub_is_unreachable():
        model, args = workloads.build(name)
    assert check_cubins(model.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in args], strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_function_is_in_nvidias_library(dtype):
    def everything(x):
        named = [getattr(torch, name) for name in pw.FUNCTIONS]
        pairs = (torch.hypot, torch.copysign, torch.nextafter, torch.atan2, torch.pow, torch.fmod, torch.floor_divide)
        singles = (torch.floor, torch.ceil, torch.trunc, torch.round, torch.abs, *(f for f in named if f not in pairs))
        return sum([f(x) for f in singles] + [f(x, x + 1) for f in pairs])

    assert check_cubins(everything, (torch.ones(9, dtype=dtype),), [90], strict=True)


def test_scans_compute_their_operands():
    def scans(x, index):
        return x.logcumsumexp(1), (x > 0).cumsum(0), x[:, index].cumsum(1), x[:, :1].expand(-1, 7).cummin(1)

    assert check_cubins(scans, (torch.randn(5, 300), torch.arange(9)), [90], strict=True)


def test_selection_searches_and_bags_compile():
    def model(x, indices, offsets):
        bags = [nn.functional.embedding_bag(indices, x, offsets, mode=mode, padding_idx=1) for mode in ("mean", "max")]
        return *bags, x.nanmedian(1)[0], torch.searchsorted(x, x)

    cubins = check_cubins(model, (torch.randn(3, 300), torch.arange(3), torch.arange(2)), [90], strict=True)
    assert {"embeddingbag", "merge", "search"} <= {name.split("_")[0] for name in cubins}


def test_dynamic_shapes_and_the_kernels_that_the_yardstick_lacks():
    class Others(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(40, 40)

        def forward(self, x, index):
            y = nn.functional.scaled_dot_product_attention(*[x.bfloat16()] * 3, is_causal=True)
            sums = x.index_add(1, index // index, x[:, :3]), x.index_copy(1, index, x[:, :3]), x.cumprod(1), x.prod(2)
            return y, sums, self.lstm(x)[0].sort(), x.median(1)

    dims = {0: torch.export.Dim.AUTO, 1: torch.export.Dim("n", min=3, max=2000)}, None
    cubins = check_cubins(Others(), (torch.randn(2, 9, 40), torch.arange(3)), dynamic_shapes=dims, strict=True)
    kinds = {name.split("_")[0] for name in cubins}
    assert kinds == {"attention", "loop", "matmul", "merge", "recurrence", "scan", "sort"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.uint8, torch.bfloat16], ids=str)
def test_the_catalogue_compiles(dtype, monkeypatch):
    """The interpreter accepts programs that the compiler does not."""
    count, compile_ = 0, tg.compile

    def only_compile(model, args, **options):
        nonlocal count
        count += len(cubins_of(compile_(model, args, target="cuda")._core.specializations.runner.program, 90))
        raise tg.CaptureError("It is not to be run.")

    monkeypatch.setattr(tg, "compile", only_compile)
    names = catalogue.names_for(dtype)
    verdicts = {
        x: catalogue.judge_operator(x, dtype, 1) for x in names if LONG or random.Random(f"{x}{dtype}").random() < 0.03
    }
    assert count and not {name: detail for name, (verdict, detail) in verdicts.items() if verdict == "WRONG"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_an_engine_compiles_and_saves_but_does_not_run(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with tg.profile() as profile:
        engine = tg.compile(model, (x,), target="cuda:sm_90")
    assert engine.report.target == "cuda:sm_90" and "compile a cubin" in [event.name for event in profile.events]
    with pytest.raises(tg.UnsupportedSystem, match="finds none"):
        engine(x)
    engine.save(tmp_path / "a.tg")
    torch.testing.assert_close(tg.load(tmp_path / "a.tg", target="cpu")(x), model(x))


def test_products_are_not_fused_into_sums_and_subnormals_are_kept():
    program = tg.compile(
        lambda x: (x * 0.3 - x.amax()).ceil(), (torch.ones(9),), target="cuda"
    )._core.specializations.runner.program
    ptx = "".join(compile_cubin(code, [DType.F32] * 2, 90).asm["ptx"] for code in program.code)
    assert "cvt.rpi" in ptx and "fma." not in ptx and ".ftz" not in ptx
