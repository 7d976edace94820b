"""Says how two snapshots of one build differ."""

import difflib
from typing import Any

# What the worker writes for one build: `steps`, `arena_bytes`, and digests of the `code` and of the file's `sections`.
Snapshot = dict[str, Any]

MAX_STEP_LINES = 24


def differences(old: Snapshot, new: Snapshot) -> list[str]:
    """Describe each difference in a line. Equal snapshots give none."""
    lines = []
    if old["arena_bytes"] != new["arena_bytes"]:
        lines.append(f"the arena went from {old['arena_bytes']:,} to {new['arena_bytes']:,} bytes")

    diff = difflib.ndiff(old["steps"], new["steps"])
    steps = [line for line in diff if line.startswith(("-", "+"))]
    lines += steps[:MAX_STEP_LINES]
    if len(steps) > MAX_STEP_LINES:
        lines.append(f"and {len(steps) - MAX_STEP_LINES} more changes to the steps")

    # A kernel's symbol is a digest of its IR, but a microkernel's and the launcher's are plain names.
    for symbol in sorted(old["code"].keys() & new["code"].keys()):
        if old["code"][symbol] != new["code"][symbol]:
            lines.append(f"the code of {symbol} changed")

    names = sorted(old["sections"].keys() | new["sections"].keys())
    if sections := [name for name in names if old["sections"].get(name) != new["sections"].get(name)]:
        lines.append(f"the saved file changed in: {', '.join(sections)}")
    return lines
