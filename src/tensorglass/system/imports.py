"""Tells whether the user's program has imported an optional package."""

import sys


def is_imported(package: str) -> bool:
    """Whether `package` is already loaded. If it isn't, no object of its making can have been passed in.

    Callers then import it with an ordinary statement, which costs nothing and which import-linter sees.
    """
    return package in sys.modules
