"""The report page shows a comparison or a profile whole, and only if it is of the page's engine."""

import json

import pytest
import torch
from support.pages import chain, chosen_steps, inspected, onnx_chain, profile_of, report_of
from support.paths import ROOT
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu.tuner import CpuTuner
from tensorglass.cli.main import main


def compiled(layers=3, width=32, **options):
    model, x = chain(layers, width)
    return tg.compile(model, (x,), **options), model, x


def save_as_released(comparison, path):
    """Save a comparison with only the keys that the first release wrote."""
    saved = comparison.as_json()
    path.write_text(json.dumps({key: saved[key] for key in ("version", "first", "summary", "layers", "notes")}))
    return path


def test_a_comparisons_notes_are_shown(visit, tmp_path):
    engine, model, x = compiled(8)
    comparison = tg.compare(engine, lambda x: model(x), (x,))
    (note,) = comparison.notes
    engine.save(tmp_path / "a.tg")
    saved = save_as_released(comparison, tmp_path / "c.json")
    for path in report_of(engine, tmp_path, comparison), inspected(tmp_path / "a.tg", tmp_path, "--comparison", saved):
        assert note in visit(path).inner_text("#comparison")


def test_the_page_counts_what_two_dumps_both_lack(visit, tmp_path):
    engine, _, x = compiled(8)
    for side in "ab":
        with engine.dump(tmp_path / side, ["output"]):
            engine(x)
    page = visit(report_of(engine, tmp_path, tg.compare(tmp_path / "a", tmp_path / "b")))
    assert "1 of the engine's 9 tensors" in page.inner_text("#comparison")


@pytest.mark.parametrize("other", [{"layers": 2}, {"layers": 4}, {"width": 9}, {"precision": "bfloat16"}, {}], ids=str)
def test_another_engines_comparison_is_refused(other, tmp_path):
    """The last has the same layers and the same code, and only other weights."""
    engine, *_ = compiled()
    theirs, model, x = compiled(**other)
    with pytest.raises(tg.OptionError, match="comparison is not of this engine"):
        report_of(engine, tmp_path, tg.compare(theirs, model, (x,)))
    assert not list(tmp_path.iterdir())


def test_another_models_dumps_are_refused(tmp_path):
    engine, _, x = compiled()
    other = tg.compile(nn.Tanh(), (x,))
    for side in "ab":
        with other.dump(tmp_path / side):
            other(x)
    with pytest.raises(tg.OptionError, match="Tanh"):
        report_of(engine, tmp_path, tg.compare(tmp_path / "a", tmp_path / "b"))


@pytest.mark.parametrize("layers", [2, 4])
def test_a_released_comparison_is_matched_by_its_layers(layers, tmp_path, capsys):
    compiled()[0].save(tmp_path / "a.tg")
    theirs, model, x = compiled(layers)
    saved = save_as_released(tg.compare(theirs, model, (x,)), tmp_path / "c.json")
    assert main(["inspect", str(tmp_path / "a.tg"), "--html", "--comparison", str(saved)]) == 1
    assert "comparison is not of this engine" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_comparison_suits_its_engine_when_that_is_rebuilt(precision, visit, tmp_path):
    engine, model, x = compiled(precision=precision)
    comparison = tg.compare(engine, model, (x,))
    engine.save(tmp_path / "a.tg")
    page = visit(report_of(tg.load(tmp_path / "a.tg", target="cpu:generic"), tmp_path, comparison))
    assert "other kernels" in page.inner_text("#comparison")
    assert "other kernels" not in visit(report_of(engine, tmp_path, comparison)).inner_text("#comparison")


@pytest.mark.parametrize("other", [{"layers": 2}, {"layers": 4}, {"width": 9}], ids=str)
def test_another_models_profile_is_refused(other, tmp_path):
    engine, *_ = compiled()
    theirs, _, x = compiled(**other)
    with pytest.raises(tg.OptionError, match="profile is not of this engine"):
        report_of(engine, tmp_path, profile=profile_of((theirs, x)))


@pytest.mark.parametrize("suffix", [".json", ".xplane.pb"])
def test_other_models_calls_are_left_out_of_a_profile(suffix, visit, tmp_path):
    engine, _, x = compiled()
    other = tg.compile(nn.Softmax(-1), (x,))
    saved = profile_of((other, x), (engine, x), *[(other, x)] * 3).save(tmp_path / f"p{suffix}")
    engine.save(tmp_path / "a.tg")
    page = visit(inspected(tmp_path / "a.tg", tmp_path, "--profile", saved))
    assert other.report.kernels[0].name not in page.text_content("#profile")
    assert page.locator("#timeline rect").count() == 3
    assert "4 calls of other" in page.inner_text("#profile")


def test_a_profile_of_another_build_says_so_and_opens_no_code(visit, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(CpuTuner, "fastest", lambda tuner, programs, threads: max(programs))
    model, x = nn.Sequential(nn.Softmax(-1), nn.Linear(300, 24)), torch.ones(160, 300)
    profile = profile_of((tg.compile(model, (x,), tune=True, deterministic=False), x))
    page = visit(report_of(tg.compile(model, (x,)), tmp_path, profile=profile))
    assert "other kernels" in page.inner_text("#profile")
    page.locator("#timeline rect", has_text="matmul").first.dispatch_event("click")
    assert chosen_steps(page) == []


def test_a_profile_at_other_shapes_is_the_engines_own(visit, tmp_path):
    model, x = onnx_chain()
    engine = tg.compile(model)
    page = visit(report_of(engine, tmp_path, profile=profile_of((engine, x), (engine, x[:1]))))
    assert "2 calls" in page.inner_text("#total")
    assert not page.locator("#profile .warning").count()


def test_a_trace_of_pytorchs_must_have_the_engines_kernels(visit, tmp_path):
    engine, model, x = compiled()
    for name, function in ("ours", engine), ("eager", model):
        with torch.profiler.profile() as profiler:
            function(x)
        profiler.export_chrome_trace(str(tmp_path / f"{name}.json"))
    page = visit(report_of(engine, tmp_path, profile=tg.load_profile(tmp_path / "ours.json")))
    assert engine.report.kernels[0].name in page.inner_text("#times")
    with pytest.raises(tg.OptionError, match="profile is not of this engine"):
        report_of(engine, tmp_path, profile=tg.load_profile(tmp_path / "eager.json"))


def test_a_language_models_profile_is_its_own(visit, tmp_path):
    llm = tg.load(ROOT / "tests/fixtures/language-1.tg")
    with tg.profile() as profile:
        llm.generate([1, 2], max_new_tokens=2)
    llm.save_report(tmp_path / "a.html", profile)
    page = visit(tmp_path / "a.html")
    assert page.locator("#timeline rect").count()
    assert not page.locator("#profile .warning").count()


def test_errors_that_are_no_numbers_are_plotted(visit, tmp_path):
    engine, model, x = compiled()
    model[1].bias.fill_(torch.nan)
    engine.save(tmp_path / "a.tg")
    tg.compare(engine, model, (x,)).save(tmp_path / "c.json")
    # As they are once Python's `json` has read the numbers and written them again.
    (tmp_path / "c.json").write_text((tmp_path / "c.json").read_text().replace('"inf"', "Infinity"))
    page = visit(inspected(tmp_path / "a.tg", tmp_path, "--comparison", tmp_path / "c.json"))
    assert page.locator("#errors circle").count() == 4
