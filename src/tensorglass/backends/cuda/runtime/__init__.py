"""Runs a program on a GPU, through a driver that tests can replace."""
