"""Turns collected events into profiles: their tables, their roofline, and other tools' file formats."""
