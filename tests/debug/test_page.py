"""The report page, in headless Chromium."""

import re

import pytest
import torch
from support.helpers import Block
from support.pages import chain, chosen_steps, profile_of, report_of
from support.paths import ROOT
from torch import nn

import tensorglass as tg
from tensorglass.cli.main import main

HOSTILE = "</script><img src=x onerror=alert(1)><b>$style"


def test_the_page_shows_everything_as_text(visit, tmp_path):
    model, x = nn.Sequential(Block()), torch.randn(5, 8)
    model.add_module(HOSTILE, Block())
    (engine := tg.compile(model, (x,))).save(tmp_path / "a.tg")
    model[1].up.bias += 1
    (comparison := tg.compare(engine, model, (x,))).save(tmp_path / "c.json")
    with tg.profile() as profile:
        engine(x)
    extras = "--comparison", str(tmp_path / "c.json"), "--profile", str(profile.save(tmp_path / "p.json"))
    assert main(["inspect", str(tmp_path / "a.tg"), "--html", *extras]) == 0
    page, steps = visit(tmp_path / "a.html"), len(engine.report.kernels)
    assert page.locator("img, #tree b, #steps b").count() == 0 and HOSTILE in page.inner_text("#verdict")
    assert page.locator("#steps tbody tr").count() == page.locator("#timeline rect").count() == steps
    assert page.locator("#errors circle").count() == len(comparison.layers) and page.locator("#roofline circle").count()
    assert page.locator("#memory rect").count() > len(engine.memory_map())
    page.fill("#search", "layer_norm <B>")
    assert page.inner_text("#count") == f"1 of {steps}" and HOSTILE in page.inner_text("#kernel")
    assert "ret" in page.inner_text("#kernel > pre")
    page.fill("#search", "")
    page.locator("#tree button").get_by_text("up", exact=True).first.click()
    assert "aten.linear, aten.relu" in page.inner_text("#steps") and page.inner_text("#count") == f"1 of {steps}"
    for shown in engine.report, comparison, profile, profile.table("module"):
        assert "<table>" in shown._repr_html_() and "<img" not in shown._repr_html_()
    assert "&lt;img" in comparison._repr_html_()


@pytest.mark.long
def test_a_large_model_with_a_fallback(visit, tmp_path):
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))) for _ in range(20)), nn.GELU())
    engine = tg.compile(model, (torch.randn(2, 4),), deny=["aten.gelu"])
    assert len(engine._core.specializations.traced().nodes) > 1500
    engine.save_report(tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    page.fill("#search", "17.19")
    assert page.inner_text("#count") == "1 of 402" and page.locator("#tree button").all_inner_texts() == ["17", "19"]
    page.fill("#search", "gelu")
    assert "deny list" in page.inner_text("#kernel")


def test_the_header_has_the_precision_and_the_fallbacks(visit, tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)), torch.randn(4, 32)
    engine = tg.compile(model, (x,), precision="bfloat16", keep_float32=["2"], deny=["aten.gelu"])
    page = visit(report_of(engine, tmp_path))
    assert "precision bfloat16, but for 1 layer in float32" in page.inner_text("header")
    page.locator("header").get_by_text("1 fallback").click()
    assert "deny list" in page.inner_text("#kernel")
    header = visit(report_of(tg.compile(model.half(), (x.half(),)), tmp_path)).inner_text("header")
    assert "precision float16" in header and "0 fallbacks" in header


def test_the_memory_plan_has_its_shapes_and_its_peak(visit, tmp_path):
    model, x = chain()
    engine = tg.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},), threads=3)
    page = visit(report_of(engine, tmp_path))
    for words in "input: float32[4, 8]", "rows = 4", "3 threads":
        assert words in page.inner_text("#memory")
    _, live = engine.memory_map().peak()
    rows = [row.split("\t")[:2] for row in page.locator("#memory tbody tr").all_inner_texts()]
    assert rows == [[entry.name, f"{entry.size:,}"] for entry in live]


@pytest.mark.parametrize("contents", [b'{"traceEvents": []}', b"<!doctype html><title>Mine</title>", b"\x93NUMPY"])
def test_only_a_report_page_is_overwritten(contents, tmp_path, capsys):
    model, x = chain(1)
    engine = tg.compile(model, (x,))
    engine.save(tmp_path / "a.tg")
    other = tmp_path / "a.html"
    other.write_bytes(contents)
    (tmp_path / "link.html").symlink_to(other)
    for name in [], [str(other)], [str(tmp_path / "link.html")]:
        assert main(["inspect", str(tmp_path / "a.tg"), "--html", *name]) == 1
        assert "is not a report page" in capsys.readouterr().err
    language_model = tg.load(ROOT / "tests/fixtures/language-1.tg")
    for subject in engine, language_model:
        with pytest.raises(tg.FileError, match="is not a report page"):
            subject.save_report(other)
    assert other.read_bytes() == contents


RELEASED_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'x'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tensorglass</title>
"""


@pytest.mark.parametrize("contents", ["", RELEASED_PAGE], ids=["empty", "released"])
def test_a_program_may_rewrite_its_own_page(contents, visit, tmp_path):
    (tmp_path / "report.html").write_text(contents)
    for layers in 1, 2:
        model, x = chain(layers)
        assert visit(report_of(tg.compile(model, (x,)), tmp_path)).locator("#steps tbody tr").count() == layers


@pytest.fixture
def full_page(visit, tmp_path):
    model, x = chain()
    engine = tg.compile(model, (x,))
    return visit(report_of(engine, tmp_path, tg.compare(engine, model, (x,)), profile_of((engine, x))))


@pytest.mark.parametrize("width", [360, 640, 1600])
def test_the_plots_are_legible_at_any_width(full_page, width):
    full_page.set_viewport_size({"width": width, "height": 800})
    full_page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    measure = "texts => texts.map((x) => parseFloat(getComputedStyle(x).fontSize) * x.ownerSVGElement.getScreenCTM().d)"
    for plot in "#errors", "#timeline", "#roofline", "#memory":
        assert min(full_page.eval_on_selector_all(f"{plot} svg text", measure)) >= 11
    assert full_page.evaluate("document.documentElement.scrollWidth") <= width


def tab_to(page, selector):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("selector => Boolean(document.activeElement.closest(selector))", selector):
            return
    pytest.fail(f"Tab never reaches {selector}.")


@pytest.mark.parametrize(("plot", "step"), [("#errors", 2), ("#timeline", 2), ("#roofline", 0), ("#memory", 1)])
def test_the_keyboard_reaches_each_plot(full_page, plot, step):
    tab_to(full_page, f"{plot} svg")
    for key in "ArrowRight", "ArrowRight", "Enter":
        full_page.keyboard.press(key)
    assert chosen_steps(full_page) == [step]
    assert full_page.evaluate("document.activeElement.matches('#steps .chosen')")
    full_page.keyboard.press("Escape")
    assert full_page.evaluate("plot => Boolean(document.activeElement.closest(plot))", plot)


def test_the_keyboard_reaches_a_chosen_steps_assembly(full_page):
    full_page.locator("#steps tbody tr").nth(1).click()
    full_page.keyboard.press("ArrowDown")
    tab_to(full_page, "#kernel")
    assert chosen_steps(full_page) == [2]
    full_page.keyboard.press("End")
    full_page.wait_for_function("() => document.getElementById('kernel').scrollTop > 0")


def luminance(colour):
    """Give WCAG's relative luminance of a colour in CSS's `rgb()` form."""
    channels = [int(x) / 255 for x in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_theme_has_enough_contrast(full_page, scheme):
    def shades(selector, style):
        read = "(elements, style) => elements.map((x) => getComputedStyle(x)[style])"
        return {luminance(x) for x in full_page.eval_on_selector_all(selector, read, style)}

    full_page.emulate_media(color_scheme=scheme)
    (paper,) = shades("section", "backgroundColor")
    assert (paper < 0.1) == (scheme == "dark")
    for ink in shades("td, th, h2, pre, button, .soft", "color") | shades("svg text", "fill"):
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5
