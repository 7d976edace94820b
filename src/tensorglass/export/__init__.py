"""Exports an engine file as a C library, which runs with no Python in the process."""
