"""The report page: one file, with its style, its script and its data inside."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def render_page(facts: Mapping[str, Any], memory_svg: str) -> str:
    """The script builds everything from the data, and only ever as text. Nothing else may run or be fetched."""
    page, style, script = (
        resources.files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = json.dumps(facts, separators=(",", ":")).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, digest=digest, data=data, memory=memory_svg)
