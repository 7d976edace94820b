"""Says how two snapshots of one build differ."""

import difflib
import itertools
from typing import Any

# What the worker writes for one build: `steps`, `arena_bytes`, digests of the `code`, and the file's `sections`.
Snapshot = dict[str, Any]

MAX_STEP_LINES = 24
RECORD_WIDTH = 200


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

    for name in sorted(old["sections"].keys() | new["sections"].keys()):
        records = itertools.zip_longest(old["sections"].get(name, ()), new["sections"].get(name, ()))
        # Records refer to earlier ones, so most of the differences follow from the first.
        for before, after in itertools.islice((pair for pair in records if pair[0] != pair[1]), 1):
            lines.append(f"the file's {name} section first differs at {str(before)[:RECORD_WIDTH]}")
            lines.append(f"  which is now {str(after)[:RECORD_WIDTH]}")
    return lines
