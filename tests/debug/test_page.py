"""The report page, in headless Chromium."""

import os
import shutil

import pytest
import torch
from support.helpers import Block
from torch import nn

import tensorglass as tg
from tensorglass.cli.main import main

HOSTILE = "</script><img src=x onerror=alert(1)><b>$style"


@pytest.fixture
def visit():
    browser_path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser_path:
        pytest.skip("Chromium is not on PATH, and CHROMIUM does not name it.")
    problems = []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_context(offline=True).new_page()
        page.on("pageerror", problems.append)
        page.on("console", problems.append)
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))
        yield lambda path: page.goto(path.as_uri()) and page
    assert not problems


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
