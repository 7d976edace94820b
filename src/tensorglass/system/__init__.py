"""Wrappers for the operating system: clocks, files, memory pages, signals, threads and linking."""
