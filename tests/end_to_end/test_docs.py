import os
import re
import runpy
import subprocess
import sys

import pytest
from support.architectures import ARCHITECTURES
from support.paths import ROOT

GUIDES = ["docs/wrong-answers.md", "docs/slow-model.md"]
PAGES = [str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
WITH_CODE = [page for page in PAGES if "```python" in (ROOT / page).read_text()]


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=pytest.mark.long) if page in GUIDES else page for page in WITH_CODE]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text()
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), page, "exec"), {})
    if page in GUIDES:
        monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        subprocess.run(["sh", "-ec", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.S))], check=True)
        assert (tmp_path / "model.html").exists()


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="ignore"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_operator_table_is_current():
    assert runpy.run_path(str(ROOT / "tools/operator_table.py"))["page"]() == (ROOT / "docs/operators.md").read_text()


def test_every_tested_architecture_is_listed():
    assert all(f"`{name}`" in (ROOT / "docs/operators.md").read_text() for name in ARCHITECTURES)
