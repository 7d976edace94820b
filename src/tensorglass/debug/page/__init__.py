"""Renders the report page: one HTML file, with its style, its script and its data inside."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

# These are joined into one script, in this order. Each may use the names of those before it, and only `main.js` acts.
_SCRIPTS = ("elements.js", "steps.js", "tree.js", "plots.js", "comparison.js", "profile.js", "memory.js", "main.js")


def render_page(data: Mapping[str, Any]) -> str:
    """Fill the page's HTML template with its style, its script, and the report's data as JSON.

    The script builds everything from the data, and only ever as text. The page's content security policy names the
    script's digest, so nothing else may run or be fetched.
    """
    script = "\n".join(map(_read_resource, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # A browser's JSON has no NaN and no infinities, so these become strings.
    finite_data = json.loads(json.dumps(data), parse_constant=str)
    # With `<` escaped, no name can close the element that holds the data.
    escaped_data = json.dumps(finite_data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_read_resource("page.html")).substitute(
        style=_read_resource("page.css"), script=script, digest=digest, data=escaped_data
    )


def _read_resource(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")
