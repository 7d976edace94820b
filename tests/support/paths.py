"""Folders that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
# Large data sets lie beside the checkout, and their tests are skipped where they are absent.
SHARED_DATA = ROOT.parent / "shared/data"
