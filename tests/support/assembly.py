"""Finds loops and register spills in assembly text."""

import re

VECTOR_ON_STACK = r"%[xyz]mm\d+, -?\d*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b[qs]\d+, \[sp"


def innermost_loops(text):
    """Each stretch from a label to a jump back to it that holds no other label."""
    blocks = re.findall(r"^(\.?LBB\w+):\n(.*?)(?=^\.?LBB\w+:|\Z)", text, re.M | re.S)
    return [match.group(0) for label, body in blocks if (match := re.match(rf".*{re.escape(label)}\b", body, re.S))]
