"""Presents one engine's capture under another's names, so that the rest of the comparator need not know."""
