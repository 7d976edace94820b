"""Generates the C interface's code. It is the same for every model, and reads the records that `describing.py` writes.

It does for C what `tensorglass.runtime` does for Python, around the same launcher, tapes and kernels.
"""
