"""Code generation and execution for each kind of machine, behind the `Backend` interface."""
