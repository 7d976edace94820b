"""Whole jobs, from a user's text to the answer."""
