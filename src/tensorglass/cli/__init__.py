"""The command line. Each command is a module with `add_arguments` and `run`, which returns the exit status."""
