"""Runs programs: binds a call's arguments, lays out its arena and walks its steps, on any backend."""
