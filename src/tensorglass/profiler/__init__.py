"""Profiles: their tables, and reading and writing other tools' formats."""
