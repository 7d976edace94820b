"""The report page shows the code that the engine runs, and no other."""

import dataclasses

import pytest
import torch
from support.pages import inspected, report_of
from support.paths import ROOT
from torch import nn

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.backends.cpu.tuner import CpuTuner
from tensorglass.engine.files import write_file
from tensorglass.engine.report import kernels_of
from tensorglass.program import abi
from tensorglass.program.engine_file import EngineFile
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.system.platform import architecture

FOREIGN_TARGET = "cpu:neon" if architecture() == "x86_64" else "cpu:avx2"
X = torch.ones(160, 300)
# Chooses each step that has a kernel, and gives the symbol and the listing that are then shown.
READ_LISTINGS = """rows => rows.flatMap((row) => {
    row.click();
    const symbol = document.querySelector("#symbol").textContent;
    return symbol === "branch" ? [] : [[symbol, document.querySelector("#kernel > pre").textContent]];
})"""


def listings(page):
    return page.eval_on_selector_all("#steps tbody tr", READ_LISTINGS)


def assert_lists(page, kernels):
    shown = listings(page)
    assert [symbol for symbol, _ in shown] == [kernel.name for kernel in kernels]
    assert all(f"{symbol}:" in text for symbol, text in shown)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(300, 24), nn.Softmax(-1))


@pytest.fixture
def tuned(model, empty_cache, monkeypatch):
    monkeypatch.setattr(CpuTuner, "fastest", lambda tuner, programs, threads: max(programs))
    engine = tg.compile(model, (X,), tune=True, deterministic=False)
    assert engine.report.kernels != tg.compile(model, (X,)).report.kernels
    return engine


def test_a_tuned_engine_has_its_own_listings(tuned, visit, tmp_path):
    assert_lists(visit(report_of(tuned, tmp_path)), tuned.report.kernels)


def test_a_tuned_file_has_its_own_listings(tuned, visit, tmp_path):
    tuned.save(tmp_path / "a.tg")
    assert_lists(visit(inspected(tmp_path / "a.tg", tmp_path)), tuned.report.kernels)
    assert_lists(visit(report_of(tg.load(tmp_path / "a.tg"), tmp_path)), tuned.report.kernels)
    rebuilt = tg.load(tmp_path / "a.tg", trust_code=False)
    assert rebuilt.report.kernels != tuned.report.kernels
    assert_lists(visit(report_of(rebuilt, tmp_path)), rebuilt.report.kernels)


def test_a_file_that_compiles_again_shows_the_new_code(tuned, visit, tmp_path, monkeypatch):
    tuned.save(tmp_path / "a.tg")
    monkeypatch.setattr(abi, "VERSION", abi.VERSION + 1)
    page = visit(inspected(tmp_path / "a.tg", tmp_path))
    assert_lists(page, tg.load(tmp_path / "a.tg").report.kernels)
    assert "compiles again" in page.inner_text("body")


def test_a_file_for_another_machine_shows_that_machines_code(model, visit, tmp_path):
    engine = tg.compile(model, (X,), target=FOREIGN_TARGET)
    engine.save(tmp_path / "a.tg")
    page = visit(inspected(tmp_path / "a.tg", tmp_path))
    assert_lists(page, kernels_of(EngineFile(tmp_path / "a.tg").program()))
    uses_x86_registers = any("%r" in text for _, text in listings(page))
    assert uses_x86_registers == (FOREIGN_TARGET == "cpu:avx2")
    assert "imitates" in visit(report_of(engine, tmp_path)).inner_text("body")


def test_saving_for_another_machine_times_none_of_its_code(model, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuTuner, "fastest", lambda *_: pytest.fail("This would run another machine's code."))
    tg.compile(model, (X,), target=FOREIGN_TARGET, tune=True).save(tmp_path / "a.tg")


@pytest.mark.parametrize("is_helper", [False, True])
def test_other_bytes_under_a_known_symbol_get_no_listing(model, visit, tmp_path, is_helper):
    """Another release of LLVM makes other code of the same IR, and a helper's symbol is no digest at all."""
    engine = tg.compile(model, (X,))
    instance = core_of(engine).specializations.current
    program = instance.runner.program
    matmul, softmax = (kernel.name for kernel in engine.report.kernels)
    changed = next(x.symbol for x in program.code if x.symbol not in (matmul, softmax)) if is_helper else matmul
    code = [dataclasses.replace(x, image=x.image + bytes(8)) if x.symbol == changed else x for x in program.code]
    program = dataclasses.replace(program, code=tuple(code))
    write_file(tmp_path / "a.tg", core_of(engine), instance, program, instance.backend, {})
    for path in inspected(tmp_path / "a.tg", tmp_path), report_of(tg.load(tmp_path / "a.tg"), tmp_path):
        page = visit(path)
        assert f"{changed}:" not in page.text_content("#kernel")
        assert "no listing" in page.text_content("#kernel")
        assert f"{softmax}:" in dict(listings(page))[softmax]


def test_inspecting_links_no_code(model, tmp_path, monkeypatch):
    tg.compile(model, (X,)).save(tmp_path / "a.tg")
    monkeypatch.setattr(NativeExecutable, "__init__", lambda *_: pytest.fail("Code was linked."))
    inspected(tmp_path / "a.tg", tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", ["format-1.tg", "language-1.tg"])
def test_a_released_file_shows_the_code_that_it_now_runs(name, visit, tmp_path):
    path = ROOT / "tests/fixtures" / name
    page = visit(inspected(path, tmp_path))
    assert_lists(page, tg.load(path, target=EngineFile(path).header.target).report.kernels)
    assert "calling convention 1" in page.inner_text("body")
