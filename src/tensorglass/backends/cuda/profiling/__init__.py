"""Collects a GPU's events for the running profile."""
