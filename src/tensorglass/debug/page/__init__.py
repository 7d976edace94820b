"""Renders the report page: one HTML file, with its style, its script and its data inside."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def render_page(data: Mapping[str, Any], memory_svg: str) -> str:
    """Fill the page's HTML template with its style, its script, the report's data as JSON, and the memory map.

    The script builds everything from the data, and only ever as text. The page's content security policy names the
    script's digest, so nothing else may run or be fetched.
    """
    script = _read_resource("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With `<` escaped, no name can close the element that holds the data.
    escaped_data = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_read_resource("page.html")).substitute(
        style=_read_resource("page.css"), script=script, digest=digest, data=escaped_data, memory=memory_svg
    )


def _read_resource(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")
