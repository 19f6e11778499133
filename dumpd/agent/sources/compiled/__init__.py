"""Captures module calls from inside a compiled graph, for `attach(compiled=True)`."""
