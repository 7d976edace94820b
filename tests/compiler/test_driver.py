"""Compiling from several threads, and what `TENSORGLASS_DEBUG` prints."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import check
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu.backend import CpuBackend


def test_threads_may_compile_at_once():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: check(nn.Linear(4, n).requires_grad_(False), torch.randn(2, 4)), (1, 2, 3)))


@pytest.mark.parametrize("level", range(5))
def test_debug_levels_add_up(level, monkeypatch, capsys):
    monkeypatch.setenv("TENSORGLASS_DEBUG", str(level))
    tg.compile(nn.Linear(3, 2), (torch.tensor([0.5, 1.0, 2.0]),))
    printed = capsys.readouterr().err
    titles = ["1 steps over", "graph as traced", "LLVM IR of matmul", "assembly of tile"]
    assert [title for title in titles if f"=== {title}" in printed] == titles[:level]


def many_kernels():
    model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(3, 13)))
    return model, torch.randn(2, 3)


def test_several_threads_generate_each_kernel_once_and_give_the_same_program(empty_cache, caplog):
    model, x = many_kernels()
    with caplog.at_level(logging.DEBUG, "tensorglass"):
        engine = check(model, x, threads=2)
    generated = [record.args[0] for record in caplog.records if record.msg == "Generated %s."]
    assert all(generated.count(kernel.name) == 1 for kernel in engine.report.kernels)
    assert torch.equal(engine(x), check(model, x, threads=1)(x))
    assert "tensorglass compiler" not in [thread.name for thread in threading.enumerate()]


def test_an_error_on_another_thread_reaches_the_caller(empty_cache, monkeypatch):
    generate = CpuBackend.generate_kernel

    def fail_for_the_last_layer(backend, kernel, *rest):
        if kernel.kind == "matmul" and kernel.column.extent == 13:
            raise tg.UnsupportedOperator("the last layer")
        return generate(backend, kernel, *rest)

    monkeypatch.setattr(CpuBackend, "generate_kernel", fail_for_the_last_layer)
    model, x = many_kernels()
    with pytest.raises(tg.UnsupportedOperator, match="the last layer"):
        tg.compile(model, (x,), threads=2)
