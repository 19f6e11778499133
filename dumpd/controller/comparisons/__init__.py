"""Runs comparisons in worker processes, and keeps their results."""
