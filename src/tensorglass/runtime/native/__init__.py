"""Runs generated machine code in this process: linking, the step table and the thread pool."""
