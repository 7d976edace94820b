"""The engine and the two ways to make one."""
