"""Collects timed events, counters and request labels while models run, for profiles and dumps."""
