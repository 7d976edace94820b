"""Writes docs/report.png: the report page for MiniLM, compared with a copy in which one weight was changed."""

import pathlib
import shutil
import tempfile

import torch
import transformers
from playwright.sync_api import sync_playwright

import tensorglass as tg

model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
tokens = torch.arange(1000, 1128)[None]
engine = tg.compile(model, (tokens,))
model.encoder.layer[2].intermediate.dense.weight.data[7, 11] += 0.5
comparison = tg.compare(engine, model, (tokens,))
with tg.profile() as profile:
    for _ in range(20):
        engine(tokens)
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    engine.save_report(path := pathlib.Path(folder, "page.html"), comparison, profile)
    # The picture should not show where this machine keeps its packages.
    path.write_text(path.read_text().replace(str(pathlib.Path(transformers.__file__).parents[1]) + "/", ""))
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1400, "height": 640})
    page.goto(path.as_uri())
    page.fill("#search", "layer.2")
    page.locator("#steps").get_by_text("aten.gelu").click()
    page.mouse.move(0, 0)
    bottom = page.locator("#timeline svg").bounding_box()
    clip = {"x": 0, "y": 0, "width": 1400, "height": bottom["y"] + page.evaluate("scrollY") + bottom["height"] + 8}
    page.evaluate("scrollTo(0, 0)")
    page.screenshot(path=pathlib.Path(__file__).parents[1] / "docs/report.png", full_page=True, clip=clip)
