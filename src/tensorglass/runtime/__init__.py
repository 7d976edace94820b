"""Runs programs: arenas, the thread team and the native call."""
