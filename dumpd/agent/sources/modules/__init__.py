"""Captures the arguments and results of module calls."""
