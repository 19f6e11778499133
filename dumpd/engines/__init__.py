"""Attaches dumpd to programs that do not know of it."""
