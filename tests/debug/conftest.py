"""Headless Chromium, for the tests of the report page."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not on PATH, and CHROMIUM does not name it.")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """`visit(path)` opens a page offline. The test fails if the page logs anything, or asks for another file."""
    problems = []
    context = browser.new_context(offline=True)
    page = context.new_page()
    page.set_default_timeout(10_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))

    def open_page(path):
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not problems
