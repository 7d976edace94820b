"""A program joined with its backend, weights and state, with its report and its file."""
