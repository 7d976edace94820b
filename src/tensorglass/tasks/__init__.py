"""End-to-end tasks that are built on engines. Text generation is the only one."""
