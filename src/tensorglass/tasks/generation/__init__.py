"""Generating text: the cache of keys and values, batching, sampling and ranks."""
