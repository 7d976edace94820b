"""What tests in several folders share. pytest has `tests/` on its path, so they import this as `support`."""
